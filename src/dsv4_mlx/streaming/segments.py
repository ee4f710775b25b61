"""Compiled decode steps of a streamed model, cut at every router.

The host must see a layer's routing before its experts can run. A segment is therefore one layer's
experts, then the next layer as far as its router. Each is built while the one before runs.

It ends with a start on the next layer's shared expert and hits, which the GPU computes while the
host looks at the routing and reads the misses.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..cache import LayerCache, Step
from ..cache.step import Extent, extents_of
from ..ops import stacks
from ..ops.cursor import make_cursor
from ..runner.overlap import Overlap
from ..runner.protocol import Carry, Output
from ..runner.weights import WeightWatch
from .experts import ROUTED, Begun

_KEPT = 16
"""How many shapes of step stay compiled."""

Arrays = dict[str, mx.array]


class _State(NamedTuple):
    """What one segment leaves for the next."""

    carry: Carry | None
    """The update that is pending in its streams is a stand-in for the experts' output."""
    routing: tuple[mx.array, ...]
    begun: Begun | None
    tables: dict[object, mx.array]
    shared: dict[str, Any]


class Segments:
    """As `Graphs`, for steps with no hooks and no hidden states. The pools are constants too."""

    def __init__(self) -> None:
        self._graphs: dict[Any, list[Callable[..., Any]]] = {}
        self._weights: WeightWatch | None = None

    def drop(self) -> None:
        self._graphs, self._weights = {}, None

    def drop_if_edited(self, model: Any) -> None:
        if self._weights and (self._weights.replaced(model) or self._weights.edited()):
            self.drop()

    def run(
        self,
        model: Any,
        tokens: mx.array,
        lengths: Sequence[int],
        cache: list[LayerCache],
        inputs: Mapping[str, mx.array],
        overlap: Overlap,
    ) -> Output:
        store = model.streaming.store
        if self._weights is None or self._weights.replaced(model):
            self._graphs, self._weights = {}, WeightWatch(model)
            store.compiled.add(self)
        capacity = {e.layout.ratio: e.arrays["rows"].shape[1] for e in cache if e.layout.buffers}
        extents = extents_of(cache[0].offsets, lengths)
        closing = tuple(extents[ratio].closing for ratio in capacity)
        key = (tokens.shape, *capacity.values(), model.backend, model.dtype, model.round_trips)
        graphs = self._graphs.pop(key, None)
        graphs = graphs or [_compile(model, index, capacity) for index in range(len(cache) + 1)]
        self._graphs[key] = graphs  # The most recently used come last.
        if len(self._graphs) > _KEPT:
            del self._graphs[next(iter(self._graphs))]

        def bring(index: int) -> None:
            layer = model.layers[index].ffn.layer
            store.bring(layer, store.note(layer, store.mailbox.receive(posted)))

        state = _State(None, (), None, {}, {})
        posted: mx.array
        arguments = tokens, make_cursor(cache[0].offsets, lengths), dict(inputs), closing
        for index, entry in enumerate(cache):
            state, entry.arrays, routed = graphs[index](*arguments, state, entry.arrays)
            if index:
                bring(index - 1)
            store.publish(model.layers[index].ffn.layer)
            overlap.hand_over(range(index, index + 1))
            store.mailbox.expect(posted := routed)
            store.launch([posted, state._replace(begun=None), entry.arrays])
            store.launch_on_hits(state.begun)
        output, mixed = graphs[-1](*arguments, state, {})
        bring(len(cache) - 1)
        store.launch(mixed)
        return output


def _compile(model: Any, index: int, capacity: dict[int, int]) -> Callable[..., Any]:
    # The model owns these graphs. A cycle would keep its weights alive after it is deleted.
    model = weakref.proxy(model)

    def segment(
        tokens: mx.array,
        cursor: mx.array,
        inputs: Arrays,
        closing: tuple[int, ...],
        state: _State,
        arrays: Arrays,
    ) -> tuple[Any, ...]:
        extents = {r: Extent(n, capacity[r]) for r, n in zip(capacity, closing, strict=True)}
        step = Step(model.backend, tokens, cursor, extents, inputs=inputs)
        step.tables, step.shared = dict(state.tables), {**state.shared, ROUTED: ()}
        carry, cache = state.carry, model.make_cache()
        if carry is not None:
            mixed = model.layers[index - 1].ffn.finish(*state.routing, state.begun, step)
            carry = carry._replace(streams=carry.streams._replace(update=mixed))
        if index == len(cache):
            return model.forward(step, cache, carry, range(0)).output(), mixed
        cache[index].arrays = dict(arrays)
        carry = model.forward(step, cache, carry, range(index, index + 1), head=False)
        routing = step.shared.pop(ROUTED)
        posted = model.streaming.store.mailbox.post(routing[1])
        begun = model.layers[index].ffn.begin(*routing, step)
        state = _State(carry, routing, begun, step.tables, step.shared)
        return state, cache[index].arrays, posted

    return mx.compile(stacks.as_constants()(segment))
