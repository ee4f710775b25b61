"""The live part of a ring, cut out in order of position and put back."""

from __future__ import annotations

import mlx.core as mx

from ..ops.cursor import take_rows


def cut(ring: mx.array, ends: list[int], count: int) -> mx.array:
    """`[batch, count, ...]`: each batch row's entries at the positions just before its end."""
    at = mx.array(ends, mx.int32)[:, None] + mx.arange(-count, 0)
    return take_rows(ring, at % ring.shape[1]) if count else ring[:, :0]


def paste(entries: mx.array, ends: list[int], slots: int) -> mx.array:
    """The ring that `entries` were cut from, with zeros in its other slots."""
    batch, count, *rest = entries.shape
    ordered = mx.concatenate([mx.zeros((batch, slots - count, *rest), entries.dtype), entries], 1)
    return take_rows(ordered, (mx.arange(slots) - mx.array(ends, mx.int32)[:, None]) % slots)
