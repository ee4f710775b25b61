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
        self._slots = np.zeros(scores.shape, np.int32)
        self._owners = np.full(count, NONE, np.int32)
        """Each is `layer * stride + expert`."""
        self.table = buffer(mx.zeros(self._stride, mx.int32))
        """For the GPU: the slot of each expert of the layer that was last published."""
        self.found = buffer(mx.zeros(self._stride, mx.int32))
        """The same for a layer that has not been routed yet, with `NONE` for those on disk."""

    def find(self, layer: int, experts: np.ndarray) -> np.ndarray:
        """Their slots, with `NONE` for those that are not resident."""
        slots = self._slots[layer][experts]
        return np.where(self._owners[slots] == layer * self._stride + experts, slots, NONE)

    def admit(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        self._slots[layer][experts] = slots
        self._owners[slots] = layer * self._stride + experts

    def evict(self, slots: np.ndarray | slice) -> None:
        self._owners[slots] = NONE

    def publish(self, layer: int) -> None:
        self.table.put(0, self._slots[layer])

    def publish_found(self, layer: int) -> None:
        self.found.put(0, self.find(layer, np.arange(self._stride)))

    def least_used(self, count: int, spared: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """So many slots and their owners' scores, from the lowest. Empty slots score below zero."""
        worth = self._scores[self._owners]
        # The lowest empty slots go first, since long prompts borrow the highest.
        empty = np.flatnonzero(self._owners == NONE)
        worth[empty], worth[spared] = empty - self.count, np.inf
        slots = np.argpartition(worth, count - 1)[:count]
        slots = slots[np.argsort(worth[slots])]
        return slots, worth[slots]
