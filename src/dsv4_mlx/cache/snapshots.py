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


def restore_rings(cache: Sequence[LayerCache], snapshot: mx.array | None, position: int) -> None:
    """Put a snapshot of one sequence back into its rings. With none, they are emptied."""
    start = 0
    for entry in cache:
        for name, ring in entry.layout.rings.items():
            part = mx.zeros((1, 0, *ring.shape), ring.dtype)
            if snapshot is not None and (count := entry.layout.in_snapshot(name)):
                held = snapshot[start : (start := start + count * ring.nbytes)]
                part = held.view(ring.dtype).reshape(1, count, *ring.shape)
            entry.arrays[name] = rings.paste(part, [position], ring.slots)
