"""The cache of experts: which expert each slot holds, and which to evict."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from .buffers import Buffer
from .slots import Slots
from .sources import LayerExperts

NONE = -1


class Pool(Slots):
    """Shared by all the layers of one layout.

    An expert is resident only if its slot and the slot's owner agree. So one assignment to the
    owners moves it in or out, and Ctrl-C cannot leave the two half updated.
    """

    def __init__(
        self, like: LayerExperts, count: int, buffer: type[Buffer], scores: np.ndarray
    ) -> None:
        """`scores` is `Usage.scores`: `[layers, experts]`, and changed in place."""
        super().__init__(like, count, buffer)
        self._scores, self._stride = scores.reshape(-1), scores.shape[1]
        self._owners = np.full(count, NONE, np.int32)
        """Each is `layer * stride + expert`."""
        self._tables = np.zeros((2, *scores.shape), np.int32)
        self._slots, self._found = self._tables
        self._published, self.stale = buffer(mx.zeros(self._tables.size, mx.int32)), True
        mx.eval(rows := mx.split(self._published.array, 2 * len(scores)))
        self.slots = rows[: len(scores)]
        """For the GPU, by layer and as last published: the slot that each expert has or had."""
        self.found = rows[len(scores) :]
        """The same, with `NONE` for the experts that are on disk."""

    def find(self, layer: int, experts: np.ndarray) -> np.ndarray:
        """Their slots, with `NONE` for those that are not resident."""
        slots = self._slots[layer][experts]
        return np.where(self._owners[slots] == layer * self._stride + experts, slots, NONE)

    def admit(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        self.stale = True
        self._slots[layer][experts] = slots
        self._owners[slots] = layer * self._stride + experts

    def evict(self, slots: np.ndarray | slice) -> None:
        self.stale = True
        self._owners[slots] = NONE

    def publish(self) -> None:
        """Bring `slots` and `found` up to date, after which they are no longer `stale`."""
        taken = np.flatnonzero(self._owners != NONE)
        self._found.fill(NONE)
        self._found.reshape(-1)[self._owners[taken]] = taken
        self._published.put(0, self._tables)
        self.stale = False

    def least_used(self, count: int, spared: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """So many slots and their owners' scores, from the lowest. Empty slots score below zero."""
        worth = self._scores[self._owners]
        # The lowest empty slots go first, since long prompts borrow the highest.
        empty = np.flatnonzero(self._owners == NONE)
        worth[empty], worth[spared] = empty - self.count, np.inf
        slots = np.argpartition(worth, count - 1)[:count]
        slots = slots[np.argsort(worth[slots])]
        return slots, worth[slots]
