"""The sequences in a cache: reading, trimming and forking them.

This is the one module that decides what a sequence's `History` holds. Its functions take a whole
cache, the list that `model.make_cache()` returns.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import Error
from ..ops.cursor import RING_SLACK
from . import serialize, snapshots
from .history import History
from .images import Image
from .layer import LayerCache
from .listing import Cache
from .step import Mark
from .tokens import Tokens


class Update:
    """One chunk's changes to a cache. They are made on `work`, a copy, until `commit`."""

    def __init__(self, cache: Sequence[LayerCache], tokens: mx.array, salt: str) -> None:
        batch, self._count = tokens.shape
        self.work = [entry.__copy__() for entry in cache]
        for entry in self.work:
            entry.reserve(batch, self._count)
        first = self.work[0]
        self.lengths = [min(self._count, left) for left in first.unpadded or [self._count] * batch]
        """How many of each batch row's tokens are real, and not padding."""
        self.before = first.histories or (History(),) * batch
        self.after = [
            history.extended(tokens, row, self.lengths[row], salt)
            for row, history in enumerate(self.before)
        ]
        self.marks = [
            Mark(row, position, position - history.length)
            for row, history in enumerate(self.before)
            for position in history.snapshots_due(self.lengths[row])
        ]

    def finish(self) -> list[mx.array]:
        """Once every layer has run: take the snapshots and move on. Gives all the new arrays."""
        first, after = self.work[0], self.after
        made = [snapshots.take(self.work, mark) for mark in self.marks]
        for mark, snapshot in zip(self.marks, made, strict=True):
            after[mark.row] = after[mark.row].with_snapshot(mark.position, snapshot)
        _set_histories(self.work, after)
        if first.unpadded:
            first.unpadded = [max(left - self._count, 0) for left in first.unpadded]
        for entry in self.work:
            entry.marked = {}
            made += entry.arrays.values()
        return made


def trim(cache: Sequence[LayerCache], n: int) -> int:
    """Forget the last `n` tokens, and return how many that was.

    It is exact for any `n`. Whatever must be recomputed is left to the model's next call.
    """
    n = _count(n)
    histories_of(cache)
    trimmed = cache[0].trim(n)
    histories_of(cache)
    return trimmed


def trim_rows(cache: Sequence[LayerCache], counts: Sequence[int]) -> None:
    """As `trim`, with a count for each sequence of a batch."""
    histories = histories_of(cache)
    if len(counts) != len(histories):
        raise Error(f"The cache holds {len(histories)} sequences. Give one count for each.")
    pairs = zip(histories, map(_count, counts), strict=True)
    _set_histories(cache, [h.cut_to(max(h.length - n, 0)) if n else h for h, n in pairs])


def recomputed_by_trim(cache: Sequence[LayerCache], n: int) -> int:
    """How many tokens the model's next call would read again after `trim(cache, n)`."""
    targets = [(h, max(h.length - _count(n), 0)) for h in histories_of(cache)]
    lag = sum(entry.layout.lag for entry in cache)
    reach = lag and lag + 1 + RING_SLACK
    return sum(at - h.last_snapshot(at - reach) for h, at in targets if at < h.floor)


def rewind(cache: Sequence[LayerCache], keep: int) -> int:
    """Trim to the last position, at or before `keep`, that needs no recomputing, and return it.

    The caller then feeds the tokens from there on, in whatever chunks suit it. V4.1's snapshots do
    not hold its decoder's windows, so the next call still reads that decoder's tail again.
    """
    history = history_of(cache)
    position = history.start_for(min(_count(keep), history.length))
    trim(cache, history.length - position)
    return position


def fork(cache: Sequence[LayerCache]) -> list[LayerCache]:
    """An independent copy. It shares every array until one of the two reads another token."""
    return Cache(copy.copy(entry) for entry in cache)


def tokens_of(cache: Sequence[LayerCache]) -> list[int]:
    """The token ids that the cache stands for."""
    return history_of(cache).tokens.read().tolist()


def attach_image(cache: Sequence[LayerCache], image: Image) -> None:
    """Say which image a span of tokens stands for, before the model reads them."""
    history = history_of(cache)
    if image.start < history.length:
        raise Error(
            f"The cache has read {history.length} tokens, so an image cannot start at "
            f"{image.start}. Attach it before its tokens are read, or trim the cache first."
        )
    if not cache[0].offsets:
        for entry in cache:
            entry.reserve(1, 0)
    others = [other for other in history.images if other.start != image.start]
    images = tuple(sorted([*others, image], key=lambda each: each.start))
    _set_histories(cache, [history._replace(images=images)])


def set_images(cache: Sequence[LayerCache], images: Sequence[Image]) -> None:
    """Make these the sequence's images. Those that it has already read must be among them."""
    if (history := history_of(cache)).images:
        _set_histories(cache, [history._replace(images=tuple(images))])
    else:
        for image in images:
            attach_image(cache, image)


def images_of(cache: Sequence[LayerCache]) -> tuple[Image, ...]:
    """The images that were attached, in order of position. A trim drops those that it passes."""
    return history_of(cache).images


def restore_snapshot(cache: Sequence[LayerCache], position: int) -> None:
    """Take one sequence back to a snapshot, or to its start, to read the same tokens again."""
    history = history_of(cache)
    snapshots.restore_rings(cache, history.snapshots[position] if position else None, position)
    earlier = history.cut_to(position)._replace(floor=position, images=history.images)
    _set_histories(cache, [earlier])


def restore_rings(
    cache: Sequence[LayerCache], rings: Sequence[Mapping[str, mx.array]], floor: int
) -> None:
    """Give a trimmed sequence rings that were kept earlier, good for lengths from `floor` on."""
    history = history_of(cache)
    for entry, kept in zip(cache, rings, strict=True):
        entry.arrays |= kept
    _set_histories(cache, [history._replace(floor=floor, deferred=None)])


def defer(cache: Sequence[LayerCache], work: Any) -> None:
    """Set `History.deferred` of the cache's one sequence."""
    _set_histories(cache, [history_of(cache)._replace(deferred=work)])


def skip_ahead(cache: Sequence[LayerCache], length: int, batch: int = 1) -> None:
    """Move an empty cache to `length` without reading, for benchmarks and dry runs."""
    for entry in cache:
        entry.reserve(batch, length)
    _set_histories(cache, [History(length, length, Tokens(np.zeros(length, np.int32)))] * batch)


def split(cache: Sequence[LayerCache]) -> list[list[LayerCache]]:
    """A copy of each sequence of a batch, to be recomputed alone and then given to `rejoin`."""
    check_snapshots(cache)
    if (batch := len(cache[0].histories)) > 1:
        return [[entry.extract(row) for entry in cache] for row in range(batch)]
    only = fork(cache)
    only[0].unpadded = None
    return [only]


def rejoin(cache: Sequence[LayerCache], rows: Sequence[list[LayerCache]]) -> None:
    merged = [LayerCache.merge(each) for each in zip(*rows, strict=True)] if rows[1:] else rows[0]
    merged[0].unpadded = cache[0].unpadded
    commit(cache, merged)


def check_snapshots(cache: Sequence[LayerCache]) -> None:
    """An entry that is read alone cannot tell whether its snapshots fit the other layers."""
    size = snapshots.nbytes([entry.layout for entry in cache])
    if any(held.size != size for h in cache[0].histories for held in h.snapshots.values()):
        raise serialize.damaged("a snapshot does not fit its layers")


def histories_of(cache: Sequence[LayerCache]) -> tuple[History, ...]:
    """The history of each batch row, with every entry brought in line with them.

    A trim takes effect when the first entry has it, so one that is interrupted is finished here.
    """
    if not cache or not all(isinstance(entry, LayerCache) for entry in cache):
        raise Error("This is not a cache of this package's models. Start from model.make_cache().")
    first = cache[0]
    if not first.histories:
        if first.offset:
            raise Error(
                "The first entry of this cache has no token ids. Keep the list whole and in "
                "order, or start from model.make_cache()."
            )
        first.histories = (History(),) * len(first.offsets)
    offsets = [history.length for history in first.histories]
    for entry in cache:
        if entry.offsets == offsets:
            continue
        if not any(offsets) and not entry.offset and not (offsets and entry.offsets):
            continue  # Only some entries had been given their batch size.
        if len(entry.offsets) != len(offsets) or any(map(int.__lt__, entry.offsets, offsets)):
            raise Error(
                "The layers of this cache stand at different positions. Trim, filter and merge "
                "every entry of the list alike, or start from model.make_cache()."
            )
        entry.offsets = offsets
    return first.histories


def commit(cache: Sequence[LayerCache], updated: Sequence[LayerCache]) -> None:
    """Make every entry its updated self, even if Ctrl-C arrives on the way."""
    try:
        for entry, other in zip(cache, updated, strict=True):
            entry.become(other)
    except BaseException:
        for entry, other in zip(cache, updated, strict=True):
            entry.become(other)
        raise


def history_of(cache: Sequence[LayerCache]) -> History:
    """That of the cache's one sequence."""
    histories = histories_of(cache) or (History(),)
    if len(histories) > 1:
        raise Error(
            f"This needs one sequence, and the cache holds {len(histories)}. "
            "Take one out with [entry.extract(row) for entry in cache]."
        )
    return histories[0]


def _set_histories(cache: Sequence[LayerCache], histories: Sequence[History]) -> None:
    cache[0].histories = tuple(histories)
    offsets = [history.length for history in histories]
    for entry in cache:
        entry.offsets = offsets


def _count(value: int) -> int:
    if not isinstance(value, Integral) or value < 0:
        raise Error(f"A count of tokens must be an integer, 0 or more, not {value!r}.")
    return int(value)
