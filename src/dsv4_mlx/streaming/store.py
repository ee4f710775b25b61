"""`ExpertStore`: brings the experts that a layer needs into its pool.

MLX does not see writes to a slot, so one rule keeps results exact: whatever reads slots is handed
to `launch` as soon as they are filled, and no slot is filled until those launches have finished.
No lazy graph, such as a step that mlx-lm builds ahead, is therefore left waiting to read a slot.
Only `launch_on_hits` runs beside reads, which spare its slots.
"""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import xxhash

from ..backend.residency import wire_memory
from ..backend.sources import cache_folder
from ..errors import Error
from ..progress import byte_bar
from .budget import Budget
from .cuda import for_default_device
from .files import open_files
from .pool import NONE, Pool
from .slots import Counters, Load
from .usage import Usage


class ExpertStore:
    def __init__(self, folder: Path, budget: Budget) -> None:
        """No memory is taken until `open`."""
        layers = self.layers = budget.layers
        self.budget, self.counters, self.nbytes = budget, Counters(), 0
        self.files = open_files(folder, (tensor for layer in layers for tensor in layer.tensors))
        identities = [file.identity for file in self.files.values()]
        self.digest = xxhash.xxh3_128_hexdigest(repr(identities).encode())
        """Stands for the experts in a model's fingerprint, which cannot afford to read them."""
        self.buffer, self.mailbox = for_default_device()
        # Named by content alone, so that a copy of the file starts warm too.
        name = xxhash.xxh3_64_hexdigest(repr([sample for *_, sample in identities]).encode())
        path = cache_folder() / "experts" / f"{name}.json"
        self.usage = Usage(len(layers), max(layer.count for layer in layers), path)
        weakref.finalize(self, self.usage.save)
        self.pools: list[Pool] = []
        """Each layer's."""
        self._loads: dict[int, Load] = {}
        """By layer: the reads that are under way."""
        self._launched: list[Any] = []
        self._on_hits: Any = None
        self.rehearsing = False
        """See `Streaming.rehearsal`."""
        self.compiled: weakref.WeakSet[Any] = weakref.WeakSet()
        """Whatever holds graphs that have the pools as constants. Each has a `drop` method."""

    def open(self, slots: dict[str, int]) -> None:
        """Allocate a pool for each layout, and fill it with the experts that were used most."""
        self.wait_for_readers()
        for holder in self.compiled:
            holder.drop()
        self.pools, self.nbytes, counters = [], self.budget.nbytes(slots), replace(self.counters)
        wire_memory()
        mx.synchronize()  # Until then, finished launches may hold the old pools.
        mx.clear_cache()
        scores, wanted = self.usage.scores, np.zeros(self.usage.scores.shape, bool)
        pools = {}
        for layout, count in slots.items():
            pools[layout] = Pool(self.budget.like(layout), count, self.buffer, scores)
            ours = scores * np.array([[layer.layout == layout] for layer in self.layers])
            wanted.flat[np.argsort(-ours, axis=None)[: min(count, (ours > 0).sum())]] = True
        self.pools = [pools[layer.layout] for layer in self.layers]
        sizes = wanted.sum(axis=1) * [layer.slot_bytes for layer in self.layers]
        with byte_bar("Loading experts", int(sizes.sum())) as progress:
            for number, layer in enumerate(self.layers):
                self._request(number, np.flatnonzero(wanted[number, : layer.count]))
                self._finish(number)
                progress.update(int(sizes[number]))
        self.counters = counters

    def begin_pass(self, tokens: int) -> None:
        self.usage.age(tokens)
        for pool in set(self.pools):
            pool.forget_ranking()

    def launch(self, arrays: Any) -> None:
        """Start computing `arrays`, which read slots."""
        self._launched.append(arrays)
        mx.async_eval(arrays)
        # Scratch memory is freed only when the GPU is done with it, so at most two are in flight.
        if self._launched[1:]:
            mx.eval(self._launched.pop(0))

    def launch_on_hits(self, arrays: Any) -> None:
        """As `launch`, for work that reads only `Pool.found` and the hits of the layer that is
        brought next. The reads of that layer spare those, and so need not wait for it.
        """
        self._on_hits = arrays
        mx.async_eval(arrays)

    def wait_for_readers(self) -> None:
        # Taken off the list first, or one launch that fails would fail every later call.
        launched, self._launched = self._launched, []
        mx.eval(launched)

    def note(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """Count a routing `[..., used]` towards what is kept, and give the experts in it."""
        if self.rehearsing:
            return np.zeros(0, int)
        count, ids = self.layers[layer].count, chosen.ravel()
        # As unsigned numbers, negative ones are too large as well.
        if ids.astype(np.uint32).max() >= count:
            raise Error(
                f"Layer {layer} was routed to experts {chosen.min()} to {chosen.max()}, but has "
                f"{count}. Check any edit of the routing."
            )
        counts = np.bincount(ids)
        self.usage.note(layer, counts, chosen.size // chosen.shape[-1])
        return counts.nonzero()[0]

    def prefetch(self, layer: int, experts: np.ndarray) -> None:
        """Start on experts that a later layer of this pass will ask for, if there is room."""
        pool = self.pools[layer]
        if layer not in self._loads and len(self._promised(pool)) + len(experts) <= pool.count // 2:
            self._request(layer, experts)

    def bring(self, layer: int, experts: np.ndarray) -> None:
        """Wait until these experts, which must fit the pool, are in it and in its table."""
        pool, read = self.pools[layer], self._finish(layer)
        if self._loads and len(self._promised(pool)) + len(experts) > pool.count:
            self.finish_reads()
        self._request(layer, experts)
        read += self._finish(layer)
        self.counters.hits += max(len(experts) - read, 0)
        self.publish(layer)

    def publish(self, layer: int) -> None:
        """Tell the GPU where that layer's experts are. It costs nothing if none has moved."""
        if (pool := self.pools[layer]).stale:
            self.wait_for_readers()
            on_hits, self._on_hits = self._on_hits, None
            mx.eval(on_hits)
            pool.publish()

    def finish_reads(self) -> None:
        for layer in list(self._loads):
            self._finish(layer)

    def abandon(self) -> None:
        """After an error. Slots being read stay empty: only a finished read gives one an owner."""
        for load in self._loads.values():
            load.cancel()
        self._loads = {}
        # Ctrl-C may have come before one of these was launched, and no other thread could run it.
        for arrays in (*self._launched, self._on_hits, self.mailbox.expected):
            with contextlib.suppress(RuntimeError):
                mx.eval(arrays)
        self._launched, self._on_hits, self.mailbox.expected = [], None, None

    def _promised(self, pool: Pool) -> list[int]:
        """The slots that are being filled."""
        loads = (load for load in self._loads.values() if load.into is pool)
        return [slot for load in loads for slot in load.slots.tolist()]

    def _request(self, layer: int, experts: np.ndarray) -> None:
        pool = self.pools[layer]
        held = pool.find(layer, experts)
        if not len(missing := experts[held == NONE]):
            return
        self.wait_for_readers()
        slots = pool.victims(len(missing), {*held.tolist(), *self._promised(pool)} - {NONE})
        pool.evict(slots)
        self._loads[layer] = Load(self.files, self.layers[layer], missing, pool, slots)
        self._loads[layer].start()

    def _finish(self, layer: int) -> int:
        """Wait for that layer's reads, if any, and say how many experts they brought."""
        if (load := self._loads.get(layer)) is None:
            return 0
        load.finish(self.counters)
        self.pools[layer].admit(layer, load.experts, load.slots)
        del self._loads[layer]
        return len(load.experts)
