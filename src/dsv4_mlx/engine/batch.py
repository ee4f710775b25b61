"""The sequences that share each decode step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from ..cache import Cache, LayerCache, fork, slots
from ..cache.layout import GROWTH
from ..cache.sequence import trim_rows
from ..config import ALL_RATIOS
from ..models import Model
from .sequence import CachedSequence, hidden_kept

SPARE_BYTES = 2e9


class Batch:
    """A lone sequence decodes in its own cache. Two or more move into one cache with slots, and
    each gets a cache of its own back when it leaves.

    Args:
        most: The most sequences that it will hold.
        spare_bytes: Slots are allocated ahead of need while the buffers stay under this size.
    """

    def __init__(self, model: Model, most: int = 1, spare_bytes: float = SPARE_BYTES) -> None:
        self._model, self._most, self._spare_bytes = model, most, spare_bytes
        self.sequences: list[CachedSequence] = []
        """In the order of the batch's rows."""
        self._cache: list[LayerCache] = []
        self._slots = self._room = 0
        """The shape of the shared buffers; 0 while there are none."""

    def join(self, sequence: CachedSequence) -> None:
        """Add it as the last row. It must have no work left for `catch_up`."""
        if not self.sequences:
            self._cache = sequence.cache
        else:
            if not self._slots:
                self._cache, self.sequences[0].cache = fork(self._cache), []
            self._make_room(len(self.sequences) + 1, max(self._cache[0].offset, sequence.length))
            slots.join(self._cache, sequence.cache)
            sequence.cache = []
        self.sequences.append(sequence)

    def leave(self, row: int) -> None:
        """Take that row out. The last row takes its place."""
        sequences = self.sequences
        if len(sequences) > 2:
            sequences[row].cache = self._extract(row)
            slots.leave(self._cache, row)
        elif self._slots:
            sequences[0].cache, sequences[1].cache = self._extract(0), self._extract(1)
            self._cache, self._slots, self._room = sequences[1 - row].cache, 0, 0
        else:
            self._cache = []
        sequences[row] = sequences[-1]
        sequences.pop()

    def copy_of(self, row: int) -> CachedSequence:
        sequence = self.sequences[row]
        return replace(sequence, cache=self._extract(row)) if self._slots else sequence.fork()

    def read(self, tokens: mx.array, keep_hidden: bool) -> mx.array:
        """`[rows, count]` -> the logits after each of them. A drafter needs `keep_hidden`."""
        model, cache = self._model, self._cache
        if self._slots:
            self._make_room(len(self.sequences), cache[0].offset + tokens.shape[1])
        logits, hidden = model.read(tokens, cache, hidden_layers=self.sequences[0].hidden_layers)
        if not keep_hidden:
            return logits
        for row, (sequence, end) in enumerate(zip(self.sequences, cache[0].offsets, strict=True)):
            own = hidden[row : row + 1] if self._slots else hidden
            sequence.recent = sequence.recent.plus(own, end, hidden_kept(model))
        return mx.depends(logits, hidden)

    def trim(self, counts: Sequence[int]) -> None:
        """Take back that many of each row's latest tokens, such as rejected drafts."""
        trim_rows(self._cache, counts)
        for sequence, end in zip(self.sequences, self._cache[0].offsets, strict=True):
            sequence.recent = sequence.recent.cut_to(end)

    def _extract(self, row: int) -> list[LayerCache]:
        return Cache(entry.extract(row) for entry in self._cache)

    def _make_room(self, rows: int, length: int) -> None:
        """Resize the buffers if they are too small, or far too large since a long row left."""
        room = room_for(length)
        if rows > self._slots or not room <= self._room < 4 * room:
            per_slot = room * sum(entry.layout.bytes_per_token for entry in self._cache)
            count = max(rows, min(self._most, int(self._spare_bytes // max(per_slot, 1))))
            slots.resize(self._cache, count, room)
            self._slots, self._room = count, room


def room_for(length: int) -> int:
    """The tokens that a slot holds when the longest sequence has `length`.

    Each size needs its own compiled steps, so there are few: `GROWTH` times 1, 2, 3, 4, 6, 8, 12...
    """
    # A row that completes no group in a step still writes one, past its end.
    steps = -(-(length + max(ALL_RATIOS)) // GROWTH)
    unit = 1 << max(steps.bit_length() - 2, 0)
    return -(-steps // unit) * unit * GROWTH
