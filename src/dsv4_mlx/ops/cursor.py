"""Each sequence's position as an array, and the ring buffers that are indexed by position.

A cursor is int32 `[at least 4, 2]`: for each sequence of the batch, its offset (the position of the
chunk's first token) and its length (how many of the chunk's tokens are real, not padding). As an
array, it lets one compiled graph serve every position. It is padded to 8 elements for the reason
that `small_inputs` gives.

A ring is `[batch, slots, ...]` and keeps position p in slot `p % slots`.
"""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

RING_SLACK = 16
"""Positions that a ring keeps beyond those that the next token needs, for short rewinds."""


def cursor_rows(offsets: Sequence[int], lengths: Sequence[int]) -> list[mx.array]:
    """A cursor in pieces of 8 bytes.

    On CUDA, MLX puts any larger array that the host fills in managed memory, and the GPU would then
    wait for a page to migrate in every step.
    """
    return [mx.array([row], mx.int32) for row in zip(offsets, lengths, strict=True)]


def join_cursor(rows: list[mx.array]) -> mx.array:
    return mx.contiguous(mx.tile(mx.concatenate(rows), (-(-4 // len(rows)), 1)))


def make_cursor(offsets: Sequence[int], lengths: Sequence[int]) -> mx.array:
    return join_cursor(cursor_rows(offsets, lengths))


def positions(cursor: mx.array, batch: int, start: int, stop: int) -> mx.array:
    """`[batch, stop - start]`: the positions of those tokens of the chunk."""
    return cursor[:batch, :1] + mx.arange(start, stop, dtype=mx.int32)


def take_rows(source: mx.array, index: mx.array) -> mx.array:
    """`source[b, index[b, ...]]` for every batch row b."""
    batch = mx.arange(source.shape[0]).reshape(-1, *[1] * (index.ndim - 1))
    return source[batch, mx.stop_gradient(index)]


def look_back(ring: mx.array, new: mx.array, cursor: mx.array, at: mx.array) -> mx.array:
    """The entries at positions `at: [batch, n]`, from the chunk or, before it, from the ring."""
    batch, slots = ring.shape[:2]
    ahead = at - cursor[:batch, :1]
    index = mx.where(ahead >= 0, slots + mx.minimum(ahead, new.shape[1] - 1), at % slots)
    return take_rows(mx.concatenate([ring, new], axis=1), index)


def advance(ring: mx.array, new: mx.array, cursor: mx.array) -> mx.array:
    """The ring with the chunk's real tokens written into it."""
    batch, slots = ring.shape[:2]
    last = cursor[:batch].sum(axis=1, keepdims=True) - 1
    return look_back(ring, new, cursor, last - (last - mx.arange(slots)) % slots)
