"""Whole layers of experts, for long prompts. One layer is read while the one before computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..formats.matrix import Matrix
from .jobs import Batch
from .pool import NONE
from .slots import Load, Slots
from .store import ExpertStore
from .usage import HALF_LIFE

_RECENT = 2 * HALF_LIFE
"""How many of a prompt's last tokens say which experts the reply is likely to need."""


@dataclass(eq=False)
class _Stage:
    """Adjacent slots that hold one layer's experts in order, so they look like its own stacks."""

    slots: Slots
    first: int
    experts: np.ndarray
    """Those that it holds. Any other slot's content is left over."""
    load: Load | None
    """Until it has finished."""
    copied: int
    """How many of the experts come from the pool."""
    recent: mx.array | None = None
    """`[tokens, used]`: the routing of the latest tokens."""


class Stages:
    """At most two layers at a time, in slots borrowed from the top of the pool.

    A pool that is smaller than a layer gets temporary slots instead.
    """

    def __init__(self, store: ExpertStore) -> None:
        self.store = store
        self._open: dict[int, _Stage] = {}
        """By layer."""
        self._keeping = Batch(())
        self._size = max(layer.count for layer in store.layers)

    def __deepcopy__(self, memo: dict[int, Any]) -> Stages:
        return self

    def whole(self, layer: int, chosen: mx.array) -> list[Matrix]:
        """That layer's stacks, for which the host need not wait to see `chosen`."""
        if layer not in self._open:
            self.close()
            self.store.finish_reads()
            self._start(layer)
        stage = self._open[layer]
        if stage.load is not None:
            self._finish(layer)
            self._close(layer - 1)
            if layer + 1 < len(self.store.layers) and self._free_places(layer + 1):
                self._start(layer + 1)
        earlier = [] if stage.recent is None else [stage.recent]
        stage.recent = mx.concatenate([*earlier, chosen.flatten(0, -2)])[-_RECENT:]
        return self._stacks(layer)

    def some(self, layer: int, experts: np.ndarray) -> list[Matrix]:
        """Stacks in which only these experts are right, for a pool too small to hold them."""
        self.store.finish_reads()
        self._start(layer, experts)
        self._finish(layer)
        return self._stacks(layer)

    def close(self) -> None:
        """Give the slots back to the pool."""
        for layer in sorted(self._open, reverse=True):
            self._close(layer)

    def abandon(self) -> None:
        """Stop all work after an error. The borrowed slots have no owners, so none is wrong."""
        self._keeping.cancel()
        for stage in self._open.values():
            if stage.load is not None:
                stage.load.cancel()
        self._open = {}

    def _places(self, layer: int) -> list[int]:
        """The first slot of each stage that this layer's pool has room for."""
        count = self.store.pools[layer].count
        return [count - n * self._size for n in (1, 2) if n * self._size <= count]

    def _free_places(self, layer: int) -> list[int]:
        pool = self.store.pools[layer]
        taken = [stage.first for stage in self._open.values() if stage.slots is pool]
        return [first for first in self._places(layer) if first not in taken]

    def _start(self, layer: int, experts: np.ndarray | None = None) -> None:
        store = self.store
        source, pool = store.layers[layer], store.pools[layer]
        experts = np.arange(source.count) if experts is None else experts
        store.wait_for_readers()
        slots: Slots = pool
        if places := self._free_places(layer):
            first = places[0]
            pool.evict(slice(first, first + source.count))
        else:
            slots, first = Slots(source, source.count, store.buffer), 0
        held = pool.find(layer, experts)
        hits, missing = experts[held != NONE], experts[held == NONE]
        copies = slots.copies(first + hits, pool, held[held != NONE])
        load = Load(store.files, source, missing, slots, first + missing, copies)
        self._open[layer] = _Stage(slots, first, experts, load, len(hits))
        load.start()

    def _finish(self, layer: int) -> None:
        stage = self._open[layer]
        assert stage.load is not None
        stage.load.finish(self.store.counters)
        self.store.counters.hits += stage.copied
        stage.load = None

    def _stacks(self, layer: int) -> list[Matrix]:
        stage = self._open[layer]
        return stage.slots.matrices(
            slice(stage.first, stage.first + self.store.layers[layer].count)
        )

    def _close(self, layer: int) -> None:
        """No other stage may be loading, since it copies from slots that this may refill."""
        if (stage := self._open.get(layer)) is None:
            return
        if stage.load is not None:
            stage.load.cancel()
        self.store.wait_for_readers()
        if stage.recent is not None:
            self.store.note(layer, self.store.mailbox.fetch(stage.recent))
        if stage.load is None:
            self._keep(layer, stage)
            if stage.slots is (pool := self.store.pools[layer]):
                # The others stay where they are, until their slots are needed.
                rest = stage.experts[pool.find(layer, stage.experts) == NONE]
                pool.admit(layer, rest, stage.first + rest)
        del self._open[layer]

    def _keep(self, layer: int, stage: _Stage) -> None:
        """Copy into the pool the experts that are now used more than some that it holds."""
        pool, scores = self.store.pools[layer], self.store.usage.scores[layer]
        room = min(self._places(layer), default=pool.count)
        experts = stage.experts[pool.find(layer, stage.experts) == NONE]
        experts = experts[np.argsort(-scores[experts])][:room]
        if not len(experts):
            return
        slots, worth = pool.least_used(len(experts), spared=slice(room, None))
        better = scores[experts] > worth
        experts, slots = experts[better], slots[better]
        pool.evict(slots)
        self._keeping = Batch(pool.copies(slots, stage.slots, stage.first + experts))
        self._keeping.start().wait()
        pool.admit(layer, experts, slots)
