"""What one sequence keeps so that it can go back to any earlier position.

Compressed rows only grow, so going back merely hides some. Rings forget. They have a few slots to
spare, and beyond those they are restored from a snapshot and brought forward by reading the same
tokens again.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..models.v41.backlog import Backlog
from ..ops.cursor import RING_SLACK
from .images import Image
from .tokens import Tokens

INTERVAL = 1024
"""Tokens between snapshots. A multiple of every ratio, so that no group is open at one."""
_DENSE = 9
"""Every snapshot is kept for this many intervals."""


class History(NamedTuple):
    """Immutable, so that forks share it and a call replaces it in one assignment."""

    length: int = 0
    floor: int = 0
    """The rings serve any length from here up."""
    tokens: Tokens = Tokens()
    snapshots: Mapping[int, mx.array] = MappingProxyType({})
    """By position."""
    alterations: tuple[tuple[int, str], ...] = ((0, ""),)
    """Each position from which tokens were read under another `Backend.alterations`."""
    images: tuple[Image, ...] = ()
    """In order of position. The last ones may lie ahead."""
    backlog: Backlog | None = None

    @classmethod
    def blank(cls, length: int) -> History:
        """For a cache that was moved forward without reading anything, as benchmarks do."""
        return cls(length, length, Tokens(np.zeros(length, np.int32)))

    @property
    def stale(self) -> bool:
        """Whether the rings must be restored before the next token."""
        return self.length < self.floor

    @property
    def nbytes(self) -> int:
        held: list[mx.array | np.ndarray] = [
            *self.snapshots.values(),
            *(image.pixels for image in self.images),
        ]
        backlog = self.backlog.nbytes if self.backlog else 0
        return 4 * self.length + backlog + sum(array.nbytes for array in held)

    def start_for(self, length: int) -> int:
        """The last position, up to `length`, at which the rings are known."""
        return length if length >= self.floor else self.last_snapshot(length)

    def last_snapshot(self, length: int) -> int:
        return max((at for at in self.snapshots if at <= length), default=0)

    def due(self, count: int) -> range:
        """The positions at which the next `count` tokens call for a snapshot."""
        return range((self.length // INTERVAL + 1) * INTERVAL, self.length + count + 1, INTERVAL)

    def read_under(self, start: int) -> set[str]:
        """The alterations that were in force for the tokens from `start` on."""
        ends = [*(at for at, _ in self.alterations[1:]), self.length]
        spans = zip(self.alterations, ends, strict=True)
        return {digest for (at, digest), end in spans if end > max(at, start)}

    def fed(self, tokens: mx.array, row: int, count: int, digest: str) -> History:
        """After the first `count` of `tokens[row]`."""
        if not count:
            return self
        length, alterations = self.length + count, self.alterations
        if digest != alterations[-1][1]:
            alterations = (*alterations, (self.length, digest))
        floor = max(self.floor, length - RING_SLACK)
        log = self.tokens.plus(tokens, row, count)
        return History(length, floor, log, self.snapshots, alterations, self.images, self.backlog)

    def with_snapshot(self, position: int, snapshot: mx.array) -> History:
        kept = {at: held for at, held in self.snapshots.items() if _worth_keeping(at, position)}
        return self._replace(snapshots=kept | {position: snapshot})

    def cut_to(self, length: int) -> History:
        snapshots, (first, *changes) = self.snapshots, self.alterations
        if max(snapshots, default=0) > length:
            snapshots = {at: held for at, held in snapshots.items() if at <= length}
        alterations = (first, *(change for change in changes if change[0] < length))
        tokens = self.tokens.minus(self.length - length)
        images = tuple(image for image in self.images if image.start < length)
        backlog = self.backlog if length >= self.floor else None
        return History(length, self.floor, tokens, snapshots, alterations, images, backlog)


def _worth_keeping(position: int, latest: int) -> bool:
    """Two snapshots stay for each doubling of age, so no gap is longer than its age."""
    age = (latest - position) // INTERVAL
    return age <= _DENSE or position // INTERVAL % (1 << (age.bit_length() - 2)) == 0
