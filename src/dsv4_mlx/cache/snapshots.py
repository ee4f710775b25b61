"""A snapshot: the live part of every layer's rings at a position where no group is open.

It is one array of bytes, in the order of the layers and of `Layout.rings`.
"""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from . import rings
from .layer import LayerCache
from .layout import Layout
from .step import Mark


def nbytes(layouts: Sequence[Layout]) -> int:
    return sum(
        each.in_snapshot(name) * ring.nbytes
        for each in layouts
        for name, ring in each.rings.items()
    )


def take(cache: Sequence[LayerCache], mark: Mark) -> mx.array:
    """The snapshot at `mark`, from the entries that a chunk has just passed through."""
    parts = []
    for entry in cache:
        for name in entry.layout.rings:
            if count := entry.layout.in_snapshot(name):
                part = entry.marked.get((mark, name))
                if part is None:
                    held = entry.arrays[name][mark.row : mark.row + 1]
                    part = rings.cut(held, [mark.position], count)
                parts.append(part.flatten().view(mx.uint8))
    return mx.concatenate([mx.zeros(0, mx.uint8), *parts])


def restore(cache: Sequence[LayerCache], position: int) -> None:
    """Take one sequence back to a snapshot, or to its start, to read the same tokens again."""
    (history,), start = cache[0].histories, 0
    for entry in cache:
        entry.offsets = [position]
        for name, ring in entry.layout.rings.items():
            count = entry.layout.in_snapshot(name) if position else 0
            part = mx.zeros((1, 0, *ring.shape), ring.dtype)
            if count:
                held = history.snapshots[position][start : (start := start + count * ring.nbytes)]
                part = held.view(ring.dtype).reshape(1, count, *ring.shape)
            entry.arrays[name] = rings.paste(part, [position], ring.slots)
    cache[0].histories = (history.cut_to(position)._replace(floor=position, images=history.images),)
