"""Decode steps under `mx.compile`. Decode is bound by the host, and this halves the host's work."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import LayerCache, Step, fork
from ..cache.step import Extent, extents_of
from ..hooks import Hooks
from ..ops import stacks
from ..ops.cursor import cursor_rows, join_cursor
from .protocol import Carry, Output, Runnable
from .weights import WeightWatch

_KEPT = 64
"""How many shapes of step stay compiled."""
_STAGES = (0, 2, 6, 12, 20, 31, 45)
"""The first layer of each stage. They lengthen as the host gets ahead of the GPU."""

Arrays = dict[str, mx.array]
Launch = Callable[[range, Any], None]
"""Starts the GPU on a span of layers, and on the arrays that it hands to the next."""


class _State(NamedTuple):
    """What one stage leaves for the next: the model's carry, and the step's own arrays."""

    cursor: Any
    carry: Carry | None
    tables: dict[object, mx.array]
    shared: dict[str, Any]


_Graph = Callable[..., tuple[Any, list[Arrays]]]


class Graphs:
    """One graph for each shape of step and each set of compressor groups that it can complete.

    Offsets are arrays and buffers have room to spare, so one graph serves every sequence whose
    buffers have the same size, whatever is prefilled in between.

    The weights are constants of the graphs, since as inputs they would take a fifth of the host's
    time. So the graphs are dropped when a weight changes.
    """

    def __init__(self) -> None:
        self._graphs: dict[Any, dict[range, _Graph]] = {}
        self._weights: WeightWatch | None = None

    def drop_if_edited(self, model: Runnable) -> None:
        """Look for changes in place too, which is too slow to do for every token."""
        if self._weights and (self._weights.replaced(model) or self._weights.edited()):
            self._graphs, self._weights = {}, None

    def run(
        self,
        model: Runnable,
        tokens: mx.array,
        lengths: Sequence[int],
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        inputs: Mapping[str, mx.array],
        launch: Launch | None,
    ) -> Output:
        """`model.forward`, replayed. With `launch` it runs in stages, each launched at once."""
        if self._weights is None or self._weights.replaced(model):
            self._graphs, self._weights = {}, WeightWatch(model)
        capacity = {e.layout.ratio: e.arrays["rows"].shape[1] for e in cache if e.layout.buffers}
        extents = extents_of(cache[0].offsets, lengths)
        closing = tuple(extents[ratio].closing for ratio in capacity)
        arguments = tokens, cursor_rows(cache[0].offsets, lengths), dict(inputs)
        settings = model.backend, model.dtype, model.round_trips, hooks.salt, hidden_layers
        key = (tokens.shape, launch is None, *capacity.values(), *settings)
        stages = self._graphs.pop(key, None)
        if stages is None:
            firsts = [first for first in _STAGES if first < len(cache)] if launch else [0]
            spans = starmap(range, pairwise([*firsts, len(cache)]))
            stages = {span: _compile(model, span, capacity, hooks, hidden_layers) for span in spans}
            if tokens.size == 1:
                # Trace the steps that complete groups now too, so that no later token stalls.
                # A batch changes shape while others stream, so there three short stalls are better.
                for count in range(1 in capacity, len(capacity) + 1):
                    later = tuple(int(ratio in sorted(capacity)[:count]) for ratio in capacity)
                    _replay(stages, *arguments, fork(cache), later, None)
        self._graphs[key] = stages  # The most recently used come last.
        if len(self._graphs) > _KEPT:
            del self._graphs[next(iter(self._graphs))]
        return _replay(stages, *arguments, cache, closing, launch)


def _replay(
    stages: dict[range, _Graph],
    tokens: mx.array,
    cursor: list[mx.array],
    inputs: Arrays,
    cache: list[LayerCache],
    closing: tuple[int, ...],
    launch: Launch | None,
) -> Output:
    state: Any = _State(cursor, None, {}, {})
    for span, graph in stages.items():
        state, arrays = graph(tokens, inputs, state, [cache[n].arrays for n in span], closing)
        for index, updated in zip(span, arrays, strict=True):
            cache[index].arrays = updated
        if launch and span.stop < len(cache):
            launch(span, state)
    return state


def _compile(
    model: Runnable,
    span: range,
    capacity: dict[int, int],
    hooks: Hooks,
    hidden_layers: tuple[int, ...],
) -> _Graph:
    # The model owns these graphs. A cycle would keep its weights alive after it is deleted.
    model = weakref.proxy(model)

    def stage(
        tokens: mx.array,
        inputs: Arrays,
        state: _State,
        arrays: list[Arrays],
        closing: tuple[int, ...],
    ) -> tuple[Any, list[Arrays]]:
        cache = model.make_cache()
        for index, held in zip(span, arrays, strict=True):
            cache[index].arrays = dict(held)
        cursor = state.cursor if span.start else join_cursor(state.cursor)
        extents = {r: Extent(n, capacity[r]) for r, n in zip(capacity, closing, strict=True)}
        step = Step(model.backend, tokens, cursor, extents, hooks, hidden_layers, inputs)
        step.tables, step.shared = dict(state.tables), dict(state.shared)
        last = span.stop == len(cache)
        carry = model.forward(step, cache, state.carry, span, head=last)
        result = carry.output() if last else _State(cursor, carry, step.tables, step.shared)
        return result, [cache[index].arrays for index in span]

    return mx.compile(stacks.as_constants()(stage))
