"""A batch that sequences join and leave while the others' compressed rows stay where they are.

Its buffers are `[slots, room, ...]`, with the sequences in the first slots and the rest to spare.
Its rings, whose size does not depend on the context, have exactly one batch row per sequence.
"""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from .layer import LayerCache
from .sequence import histories_of


def resize(batch: Sequence[LayerCache], slots: int, room: int) -> None:
    """Move the sequences into new buffers of `slots` slots, each with room for `room` tokens."""
    _allocate(batch)
    for entry in batch:
        for name in entry.layout.buffers:
            used = entry.arrays[name][: len(entry.offsets)]
            entry.arrays[name] = _fitted(used, slots, room // entry.layout.ratio)
        entry.room = room
    _evaluate(batch)


def join(batch: Sequence[LayerCache], cache: Sequence[LayerCache]) -> None:
    """Copy the one sequence of `cache` into the first spare slot."""
    _allocate(cache)
    _evaluate(batch)
    for entry, new in zip(batch, cache, strict=True):
        for name in entry.layout.buffers:
            # The whole slot, since a NaN that an earlier sequence left would survive masking.
            rows = _fitted(new.arrays[name], 1, entry.arrays[name].shape[1])
            _write(entry, name, len(entry.offsets), rows)
        for name in entry.layout.rings:
            entry.arrays[name] = mx.concatenate([entry.arrays[name], new.arrays[name]])
        entry.offsets = entry.offsets + new.offsets
        entry.histories += new.histories
    _evaluate(batch)


def leave(batch: Sequence[LayerCache], slot: int) -> None:
    """Drop the sequence in `slot`. The last one takes its place, so that no step runs a gap."""
    order = list(range(len(batch[0].offsets)))
    order[slot] = order[-1]
    last = order.pop()
    if slot != last:
        # Gathered and evaluated first: a view would hold the buffer, and the write would copy it.
        index = mx.array([last])
        moved = [{name: e.arrays[name][index] for name in e.layout.buffers} for e in batch]
        mx.eval(moved)
        for entry, buffers in zip(batch, moved, strict=True):
            for name, rows in buffers.items():
                _write(entry, name, slot, rows)
    index = mx.array(order)
    for entry in batch:
        for name in entry.layout.rings:
            entry.arrays[name] = entry.arrays[name][index]
        entry.offsets = [entry.offsets[row] for row in order]
        entry.histories = tuple(entry.histories[row] for row in order if entry.histories)
    _evaluate(batch)


def _allocate(cache: Sequence[LayerCache]) -> None:
    """A cache that has read nothing has no arrays and no history yet."""
    if not cache[0].arrays:
        for entry in cache:
            entry.reserve(1, 0)
    histories_of(cache)


def _fitted(buffer: mx.array, slots: int, rows: int) -> mx.array:
    """`buffer`, cut or padded with zeros to `[slots, rows, ...]`."""
    buffer = buffer[:, :rows]
    return mx.pad(buffer, [(0, slots - buffer.shape[0]), (0, rows - buffer.shape[1]), (0, 0)])


def _write(entry: LayerCache, name: str, slot: int, rows: mx.array) -> None:
    # A new handle, as in `LayerCache.append`. MLX writes in place if nothing else holds the buffer.
    buffer = entry.arrays[name] = mx.array(entry.arrays[name])
    buffer[slot : slot + 1] = rows


def _evaluate(cache: Sequence[LayerCache]) -> None:
    mx.eval([entry.arrays for entry in cache])
