"""The cache of experts: which expert each slot holds, and which to evict."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from ..ops.small_inputs import DEVICE_FROM
from .buffers import Buffer
from .slots import Slots
from .sources import LayerExperts

NONE = -1
_RANKED = 128
"""How many slots are ranked for eviction, beyond those that are needed at once."""


class Pool(Slots):
    """Shared by all the layers of one layout.

    An expert is resident only if its slot and the slot's owner agree. So one assignment to the
    owners moves it in or out, and Ctrl-C cannot leave the two half updated. At worst `found` then
    lacks a resident expert, which is computed with the misses.
    """

    def __init__(
        self, like: LayerExperts, count: int, buffer: type[Buffer], scores: np.ndarray
    ) -> None:
        """`scores` is `Usage.scores`: `[layers, experts]`, and changed in place."""
        super().__init__(like, count, buffer)
        self._scores, self._stride = scores.reshape(-1), scores.shape[1]
        self._owners = np.full(count, NONE, np.int32)
        """Each is `layer * stride + expert`."""
        self._victims: list[tuple[int, int, float]] = []
        """Slots with their owners and scores when they were ranked, the least used last."""
        self._tables = np.zeros(2 * scores.size + DEVICE_FROM, np.int32)
        self._slots = self._tables[: scores.size].reshape(scores.shape)
        # An owner of NONE indexes the padding at its end.
        self._found = self._tables[scores.size :]
        self._found.fill(NONE)
        self._published = buffer(mx.zeros(self._tables.size, mx.int32))
        starts, length = range(0, 2 * scores.size, self._stride), max(self._stride, DEVICE_FROM)
        mx.eval(rows := [self._published.array[start : start + length] for start in starts])
        self.slots = rows[: len(scores)]
        """For the GPU, by layer: the slot that each expert has, or last had."""
        self.found = rows[len(scores) :]
        """The same, with `NONE` for the experts that are on disk."""
        self.stale = True
        """Whether an expert has moved since those two were published."""

    def find(self, layer: int, experts: np.ndarray) -> np.ndarray:
        """Their slots, with `NONE` for those that are not resident."""
        slots = self._slots[layer][experts]
        return np.where(self._owners[slots] == layer * self._stride + experts, slots, NONE)

    def admit(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        self.stale, owners = True, layer * self._stride + experts
        self._slots[layer][experts] = slots
        self._owners[slots] = owners
        self._found[owners] = slots

    def evict(self, slots: np.ndarray | slice) -> None:
        self.stale = True
        self._found[self._owners[slots]] = NONE
        self._owners[slots] = NONE

    def publish(self) -> None:
        self._published.put(0, self._tables)
        self.stale = False

    def forget_ranking(self) -> None:
        """Call this when the scores have aged."""
        self._victims = []

    def victims(self, count: int, spared: set[int]) -> np.ndarray:
        """So many of the least used slots.

        Ranking takes as long as a tenth of a miss, so one ranking serves a pass while it lasts.
        Slots that have been used or refilled since are passed over.
        """
        chosen: list[int] = []
        while len(chosen) < count:
            if not self._victims:
                taken = np.array([*spared, *chosen], int)
                slots, worth = self.least_used(min(count + _RANKED, self.count - len(taken)), taken)
                ranked = zip(
                    slots.tolist(), self._owners[slots].tolist(), worth.tolist(), strict=True
                )
                self._victims = list(ranked)[::-1]
            slot, owner, score = self._victims.pop()
            unused = self._owners[slot] == owner and (owner == NONE or self._scores[owner] <= score)
            if unused and slot not in spared:
                chosen.append(slot)
        return np.array(chosen)

    def least_used(self, count: int, spared: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """So many slots and their owners' scores, from the lowest. Empty slots score below zero."""
        worth = self._scores[self._owners]
        # The lowest empty slots go first, since long prompts borrow the highest.
        empty = np.flatnonzero(self._owners == NONE)
        worth[empty], worth[spared] = empty - self.count, np.inf
        slots = np.argpartition(worth, count - 1)[:count]
        slots = slots[np.argsort(worth[slots])]
        return slots, worth[slots]
