"""The live part of a ring, cut out in order of position and put back."""

from __future__ import annotations

import mlx.core as mx

from ..ops.cursor import take_rows


def cut(ring: mx.array, ends: list[int], count: int) -> mx.array:
    """`[batch, count, ...]`: each batch row's entries at the positions just before its end."""
    slots = ring.shape[1]
    if len(ends) == 1:
        # mlx-lm asks for every layer's after each chunk of a prompt, so this takes one launch.
        start = (ends[0] - count) % slots
        wrapped = [ring[:, : start + count - slots]] if start + count > slots else []
        return mx.concatenate([ring[:, start : start + count], *wrapped], axis=1)
    at = mx.array(ends, mx.int32)[:, None] + mx.arange(-count, 0)
    return take_rows(ring, at % slots) if count else ring[:, :0]


def paste(entries: mx.array, ends: list[int], slots: int) -> mx.array:
    """The ring that `entries` were cut from, with zeros in its other slots."""
    batch, count, *rest = entries.shape
    ordered = mx.concatenate([mx.zeros((batch, slots - count, *rest), entries.dtype), entries], 1)
    return take_rows(ordered, (mx.arange(slots) - mx.array(ends, mx.int32)[:, None]) % slots)
