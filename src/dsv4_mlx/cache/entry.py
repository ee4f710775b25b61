"""One entry of the cache list as mlx-lm handles it: trimmed, copied, saved and batched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import mlx.core as mx

from ..errors import Error
from . import serialize
from .history import History
from .layout import GROWTH, Layout


class BaseLayerCache:
    """The arrays of one layer, each with a leading batch axis.

    - `window`: a ring of the latest rows;
    - `rows` and `keys`: one per complete group, in buffers with room to spare;
    - `open_rows` and `open_keys`: rings of the compressors' latest inputs.

    mlx-lm works on one entry at a time, so a sequence's history is kept on the first entry of
    the list. The methods here only carry it along; `cache.sequence` decides what it holds.
    """

    def __init__(self, layout: Layout, arrays: dict[str, mx.array] | None = None) -> None:
        self.layout = layout
        self.arrays = arrays or {}
        self.offsets: list[int] = []
        """Tokens read, for each batch row. Empty until the first call sets the batch size."""
        self.histories: tuple[History, ...] = ()
        """One for each batch row, on the first entry alone."""
        self.unpadded: list[int] | None = None
        """Between `prepare` and `finalize`, how many real tokens each batch row has yet to read."""
        self.room = 0
        """The buffers hold at least this many tokens."""

    @property
    def offset(self) -> int:
        return max(self.offsets, default=0)

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return not self.offset

    @property
    def nbytes(self) -> int:
        arrays = sum(array.nbytes for array in self.arrays.values())
        return arrays + sum(history.nbytes for history in self.histories)

    def reserve(self, batch: int, tokens: int, growth: int = GROWTH) -> None:
        """Make room for `tokens` more in each batch row."""
        if not self.arrays:
            self.offsets, self.arrays = [0] * batch, self.layout.empty(batch)
        # One spare row, for batch rows that complete fewer groups than their neighbours.
        needed = max(self.offsets) + tokens + self.layout.ratio * (batch > 1)
        if needed > self.room:
            room = -(-needed // growth) * growth
            for name in self.layout.buffers:
                self.arrays[name] = _padded(self.arrays[name], room // self.layout.ratio)
            self.room = room

    def is_trimmable(self) -> bool:
        return True

    def trim(self, n: int) -> int:
        """Forget the last `n` tokens of each batch row. The model's next call does any work."""
        if n <= 0 or not self.offsets:
            return 0
        before = self.offsets
        if self.histories:
            self.histories = tuple(h.cut_to(max(h.length - n, 0)) for h in self.histories)
        self.offsets = [at - n if at > n else 0 for at in before]
        return min(n, max(before))

    def __copy__(self) -> Self:
        other = type(self)(self.layout, dict(self.arrays))
        other.offsets, other.histories = list(self.offsets), self.histories
        other.unpadded, other.room = self.unpadded, self.room
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Arrays are replaced and never changed, so copies can share them.
        return self.__copy__()

    def take_buffers(self, later: BaseLayerCache) -> None:
        """Use the buffers of a copy that has read on. They differ only beyond this entry's rows."""
        if self.arrays:
            self.arrays |= {name: later.arrays[name] for name in self.layout.buffers}
            self.room = later.room

    def become(self, other: BaseLayerCache) -> None:
        self.__dict__ = other.__dict__

    @property
    def state(self) -> dict[str, mx.array]:
        """All that is live, in the stored format. Evaluating it evaluates the whole entry."""
        return serialize.write(
            serialize.Contents(self.layout, self.offsets, self.arrays, self.histories)
        )

    @state.setter
    def state(self, state: Mapping[str, mx.array]) -> None:
        self.become(self.from_state(state))

    @classmethod
    def from_state(cls, state: Mapping[str, mx.array]) -> Self:
        contents = serialize.read(state)
        entry = cls(contents.layout, contents.arrays)
        entry.offsets, entry.histories = contents.offsets, contents.histories
        return entry

    @classmethod
    def merge(cls, entries: Sequence[BaseLayerCache]) -> Self:
        """One batch of all their rows. An entry that has read nothing counts as one row."""
        if not entries or any(
            not isinstance(entry, BaseLayerCache) or entry.layout != entries[0].layout
            for entry in entries
        ):
            raise Error(
                "Only caches of one model, dtype and round_trips can form a batch. "
                "Make them all with the same model's make_cache()."
            )
        layout = entries[0].layout
        parts = [entry.arrays or layout.empty(1) for entry in entries]
        merged = cls(layout)
        for name in parts[0]:
            longest = max(part[name].shape[1] for part in parts)
            merged.arrays[name] = mx.concatenate([_padded(part[name], longest) for part in parts])
        merged.offsets = [at for entry in entries for at in entry.offsets or [0]]
        if any(entry.histories for entry in entries):
            merged.histories = tuple(
                history
                for entry in entries
                for history in entry.histories or [History()] * (len(entry.offsets) or 1)
            )
        return merged

    def extend(self, other: BaseLayerCache) -> None:
        self.become(self.merge([self, other]))

    def filter(self, keep: Sequence[int] | mx.array) -> None:
        """Keep only those batch rows, in that order."""
        rows = [int(row) for row in keep]
        if rows != list(range(len(self.offsets) or 1)):
            self.become(self._rows(rows))

    def extract(self, row: int) -> Self:
        """A copy of one batch row."""
        entry = self._rows([row])
        entry.unpadded = None
        # Left lazy, the copy would hold the batch's buffers, and the next append would copy them.
        mx.async_eval(entry.arrays)
        return entry

    def _rows(self, rows: list[int]) -> Self:
        batch, entry = len(self.offsets) or 1, type(self)(self.layout)
        if not all(-batch <= row < batch for row in rows):
            raise Error(f"The cache holds {batch} sequences, so it has no rows {rows}.")
        if not rows or not self.arrays:
            return entry
        entry.offsets = [self.offsets[row] for row in rows]
        entry.histories = tuple(self.histories[row] for row in rows if self.histories)
        entry.unpadded = self.unpadded and [self.unpadded[row] for row in rows]
        index = mx.array(rows)
        for name, array in self.arrays.items():
            if name in self.layout.buffers:
                array = array[:, : entry.offset // self.layout.ratio]
            shape = (len(rows), *array.shape[1:])
            entry.arrays[name] = array[index] if array.size else mx.zeros(shape, array.dtype)
        return entry

    def prepare(
        self,
        *,
        lengths: Sequence[int] | None = None,
        right_padding: Sequence[int] | None = None,
        left_padding: Sequence[int] | None = None,
    ) -> None:
        """Until `finalize`, batch row b has `lengths[b]` real tokens, and then only padding."""
        if any(left_padding or ()) or (lengths is None and any(right_padding or ())):
            raise Error("Pad a batch on the right, and pass the length of each row as `lengths`.")
        if lengths is not None and min(lengths, default=-1) < 0:
            raise Error(f"`lengths` needs a count of tokens for each batch row, not {lengths}.")
        self.unpadded = None if lengths is None else [int(length) for length in lengths]

    def finalize(self) -> None:
        self.unpadded = None


def _padded(array: mx.array, count: int) -> mx.array:
    batch, held, *rest = array.shape
    if held >= count:
        return array
    return mx.concatenate([array, mx.zeros((batch, count - held, *rest), array.dtype)], axis=1)
