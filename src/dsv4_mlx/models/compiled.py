"""Decode steps under `mx.compile`. Decode is bound by the host, and this halves its work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import is_
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from ..cache import LayerCache, Step
from ..cache.step import Extent, extents_of
from ..ops.cursor import cursor_rows, join_cursor

if TYPE_CHECKING:
    from .v4 import Model

_KEPT = 8
"""How many shapes of step stay compiled."""

Arrays = list[dict[str, mx.array]]
Graph = Callable[..., tuple[mx.array, mx.array, Arrays]]


class CompiledSteps:
    """One graph for each shape of step and each set of groups that it can complete.

    Offsets are arrays and buffers have room to spare, so a graph serves until a buffer grows.

    The weights are constants of the graphs: as inputs they would take a fifth of the host's time.
    So the graphs go when a weight or a module is replaced. An edit in place cannot be seen, and
    takes effect with the next prompt.
    """

    def __init__(self) -> None:
        self._graphs: dict[Any, Graph] = {}
        self._containers: list[Iterable[Any]] = []
        self._contents: list[Any] = []

    def forget(self) -> None:
        self._graphs, self._containers, self._contents = {}, [], []

    def _follow(self, model: Model) -> None:
        contents = list(chain.from_iterable(self._containers))
        if len(contents) == len(self._contents) > 0 and all(map(is_, contents, self._contents)):
            return
        self.forget()
        # Views, which show later changes to their modules.
        self._containers = [model.layers, *(module.values() for module in model.modules())]
        self._contents = list(chain.from_iterable(self._containers))

    def run(
        self,
        model: Model,
        tokens: mx.array,
        offsets: Sequence[int],
        lengths: Sequence[int],
        cache: list[LayerCache],
        inputs: dict[str, mx.array],
    ) -> tuple[mx.array, mx.array]:
        """What `model.forward` gives."""
        self._follow(model)
        capacity = {e.layout.ratio: e.arrays["rows"].shape[1] for e in cache if e.layout.buffers}
        extents = extents_of(offsets, lengths)
        closing = tuple(extents[ratio].closing for ratio in capacity)
        held = [entry.arrays for entry in cache]
        arguments = (tokens, cursor_rows(offsets, lengths), held, inputs)
        key = (tokens.shape, *capacity.values(), model.backend, model.dtype, model.round_trips)
        graph = self._graphs.pop(key, None)
        if graph is None:
            graph = _compile(model, capacity)
            if tokens.shape[1] == 1:
                # Trace what later steps will need now, so that none of them stalls.
                for small in range(1 in capacity, len(capacity) + 1):
                    graph(*arguments, tuple(int(r in sorted(capacity)[:small]) for r in capacity))
        self._graphs = dict(list(self._graphs.items())[1 - _KEPT :]) | {key: graph}
        logits, features, arrays = graph(*arguments, closing)
        for entry, updated in zip(cache, arrays, strict=True):
            entry.arrays = updated
        return logits, features


def _compile(model: Model, capacity: dict[int, int]) -> Graph:
    def step(
        tokens: mx.array,
        cursor: list[mx.array],
        arrays: Arrays,
        inputs: dict[str, mx.array],
        closing: tuple[int, ...],
    ) -> tuple[mx.array, mx.array, Arrays]:
        extents = {r: Extent(n, capacity[r]) for r, n in zip(capacity, closing, strict=True)}
        cache = model.make_cache()
        for entry, held in zip(cache, arrays, strict=True):
            entry.arrays = dict(held)
        at = Step(model.backend, tokens, join_cursor(cursor), extents, inputs=inputs)
        logits, features = model.forward(at, cache)
        return logits, features, [entry.arrays for entry in cache]

    return mx.compile(step)
