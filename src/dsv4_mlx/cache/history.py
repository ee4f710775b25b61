"""What one sequence keeps so that it can be trimmed to any earlier position.

Compressed rows only grow, so a trim merely hides the last ones. The sliding window and the
compressors' open groups are ring buffers, which forget. They have a few slots to spare for short
trims. For longer ones they are restored from a snapshot, and the tokens after it are read again.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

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
    """The shortest length to which a trim is free, because the rings still hold what it needs."""
    tokens: Tokens = Tokens()
    snapshots: Mapping[int, mx.array] = MappingProxyType({})
    """By position."""
    salts: tuple[tuple[int, str], ...] = ((0, ""),)
    """Each position from which tokens were read under another `Hooks.salt`, and that salt."""
    images: tuple[Image, ...] = ()
    """In order of position. The last ones may lie ahead."""
    deferred: Any = None
    """Work that the model's `PrefillPolicy` put off. The cache asks only for its `nbytes` and its
    `arrays`, and drops it when the rings go out of date."""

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
        deferred = self.deferred.nbytes if self.deferred else 0
        return 4 * self.length + deferred + sum(array.nbytes for array in held)

    def start_for(self, length: int) -> int:
        """The last position, up to `length`, at which the rings are known."""
        return length if length >= self.floor else self.last_snapshot(length)

    def last_snapshot(self, length: int) -> int:
        return max((at for at in self.snapshots if at <= length), default=0)

    def snapshots_due(self, count: int) -> range:
        """The positions at which the next `count` tokens call for a snapshot."""
        return range((self.length // INTERVAL + 1) * INTERVAL, self.length + count + 1, INTERVAL)

    def read_under(self, start: int) -> set[str]:
        """The salts that were in force for the tokens from `start` on."""
        ends = [*(at for at, _ in self.salts[1:]), self.length]
        spans = zip(self.salts, ends, strict=True)
        return {salt for (at, salt), end in spans if end > max(at, start)}

    def extended(self, tokens: mx.array, row: int, count: int, salt: str) -> History:
        """This history, once the first `count` of `tokens[row]` have been read under `salt`."""
        if not count:
            return self
        length, salts = self.length + count, self.salts
        if salt != salts[-1][1]:
            salts = (*salts, (self.length, salt))
        floor = max(self.floor, length - RING_SLACK)
        log = self.tokens.plus(tokens, row, count)
        return History(length, floor, log, self.snapshots, salts, self.images, self.deferred)

    def with_snapshot(self, position: int, snapshot: mx.array) -> History:
        kept = {at: held for at, held in self.snapshots.items() if _worth_keeping(at, position)}
        return self._replace(snapshots=kept | {position: snapshot})

    def cut_to(self, length: int) -> History:
        snapshots, (first, *changes) = self.snapshots, self.salts
        if max(snapshots, default=0) > length:
            snapshots = {at: held for at, held in snapshots.items() if at <= length}
        salts = (first, *(change for change in changes if change[0] < length))
        tokens = self.tokens.minus(self.length - length)
        images = tuple(image for image in self.images if image.start < length)
        deferred = self.deferred if length >= self.floor else None
        return History(length, self.floor, tokens, snapshots, salts, images, deferred)


def _worth_keeping(position: int, latest: int) -> bool:
    """Two snapshots stay for each doubling of age, so no gap is longer than its age."""
    age = (latest - position) // INTERVAL
    return age <= _DENSE or position // INTERVAL % (1 << (age.bit_length() - 2)) == 0
