"""V4.1's hierarchical indexer: one layer keeps the best blocks of keys, and later ones score those.

A shortlist is int32 `[batch, tokens, n]`: ascending block numbers, padded with -1.
"""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from .cursor import positions


class Shortlist(NamedTuple):
    blocks: int
    size: int
    """Keys in a block."""

    def merits(self, scores: mx.array, cursor: mx.array, ratio: int) -> mx.array:
        """Each block's best score, for `TopK`. The newest visible block is always kept."""
        batch, tokens, count = scores.shape
        if spare := -count % (4 * self.size):
            scores = mx.pad(scores, [(0, 0), (0, 0), (0, spare)], constant_values=-mx.inf)
        best = mx.unflatten(scores, -1, (-1, self.size)).max(axis=-1)
        behind = (positions(cursor, batch, 1, tokens + 1) // ratio)[..., None]
        behind = behind - mx.arange(0, count + spare, self.size, dtype=mx.int32)
        return mx.where((behind > 0) & (behind <= self.size), mx.inf, best)


def rows_at(blocks: mx.array, size: int, places: mx.array) -> mx.array:
    """Indices into the shortlisted keys -> indices into the whole cache; -1 for none."""
    inside = (places >= 0) & (places < blocks.shape[-1] * size)
    block = mx.take_along_axis(blocks, places * inside // size, axis=-1)
    return mx.where(inside & (block >= 0), block * size + places % size, -1)
