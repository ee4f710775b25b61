"""Decode steps under `mx.compile`. Decode is bound by the host, and this halves its work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise, starmap
from operator import is_
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from ..cache import LayerCache, Step, fork
from ..cache.step import Extent, Shared, extents_of
from ..ops import stacks
from ..ops.cursor import cursor_rows, join_cursor
from ..ops.hyper_mix import Streams
from ..ops.shortlist import Candidates

if TYPE_CHECKING:
    from ..models.v4.model import Model

_KEPT = 8
"""How many shapes of step stay compiled."""
_STAGES = (0, 2, 6, 12, 20, 31, 45)
"""The first layer of each stage. They lengthen as the host gets ahead of the GPU."""

Arrays = dict[str, mx.array]
Carry = dict[str, Any]
"""What one stage leaves for the next, in the plain containers that `mx.compile` takes."""
Graph = Callable[..., tuple[Carry, list[Arrays]]]


class CompiledSteps:
    """One graph for each shape of step and each set of groups that it can complete.

    Offsets are arrays and buffers have room to spare, so a graph serves until a buffer grows.

    The weights are constants of the graphs: as inputs they would take a fifth of the host's time.
    So the graphs go when a weight or a module is replaced. An edit in place cannot be seen, and
    takes effect with the next prompt.
    """

    def __init__(self) -> None:
        self._graphs: dict[Any, dict[range, Graph]] = {}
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
        lengths: Sequence[int],
        cache: list[LayerCache],
        inputs: dict[str, mx.array],
        start: Callable[[range, Carry], None] | None,
    ) -> tuple[mx.array, mx.array]:
        """What `model.forward` gives. With `start`, that is called on each stage but the last."""
        self._follow(model)
        capacity = {e.layout.ratio: e.arrays["rows"].shape[1] for e in cache if e.layout.buffers}
        extents = extents_of(cache[0].offsets, lengths)
        closing = tuple(extents[ratio].closing for ratio in capacity)
        cursor = cursor_rows(cache[0].offsets, lengths)
        settings = model.backend, model.dtype, model.round_trips
        key = (tokens.shape, start is None, *capacity.values(), *settings)
        stages = self._graphs.pop(key, None)
        if stages is None:
            firsts = [first for first in _STAGES if first < len(cache)] if start else [0]
            spans = starmap(range, pairwise([*firsts, len(cache)]))
            stages = {numbers: _compile(model, capacity, numbers) for numbers in spans}
            if tokens.shape[1] == 1:
                # Trace what later steps will need now, so that none of them stalls.
                for small in range(1 in capacity, len(capacity) + 1):
                    later = tuple(int(r in sorted(capacity)[:small]) for r in capacity)
                    _replay(stages, tokens, cursor, fork(cache), inputs, later, None)
        self._graphs = dict(list(self._graphs.items())[1 - _KEPT :]) | {key: stages}
        return _replay(stages, tokens, cursor, cache, inputs, closing, start)


def _replay(
    stages: dict[range, Graph],
    tokens: mx.array,
    cursor: list[mx.array],
    cache: list[LayerCache],
    inputs: dict[str, mx.array],
    closing: tuple[int, ...],
    start: Callable[[range, Carry], None] | None,
) -> tuple[mx.array, mx.array]:
    carry: Carry = {"cursor": cursor, "source": None}
    for numbers, graph in stages.items():
        read = [*numbers] if carry["source"] is None else [carry["source"], *numbers]
        carry, arrays = graph(tokens, carry, {n: cache[n].arrays for n in read}, inputs, closing)
        for number, updated in zip(numbers, arrays, strict=True):
            cache[number].arrays = updated
        if start and numbers.stop < len(cache):
            start(numbers, carry)
    return carry["logits"], carry["features"]


def _compile(model: Model, capacity: dict[int, int], numbers: range) -> Graph:
    def stage(
        tokens: mx.array,
        carry: Carry,
        arrays: dict[int, Arrays],
        inputs: dict[str, mx.array],
        closing: tuple[int, ...],
    ) -> tuple[Carry, list[Arrays]]:
        extents = {r: Extent(n, capacity[r]) for r, n in zip(capacity, closing, strict=True)}
        cache = model.make_cache()
        for number, held in arrays.items():
            cache[number].arrays = dict(held)
        cursor = carry["cursor"] if numbers.start else join_cursor(carry["cursor"])
        step = Step(model.backend, tokens, cursor, extents, inputs=inputs)
        streams, means = (
            _resume(carry, step, cache) if numbers.start else (model.embedded(step), [])
        )
        streams, more = model.run_layers(numbers, streams, step, cache)
        if numbers.stop < len(cache):
            carry = _suspend(streams, means + more, step, cache)
        else:
            logits, features = model.outputs(streams, means + more, step)
            carry = {"logits": logits, "features": features}
        return carry, [cache[number].arrays for number in numbers]

    return mx.compile(stacks.as_constants()(stage))


def _suspend(streams: Streams, means: list[mx.array], step: Step, cache: list[LayerCache]) -> Carry:
    shared = step.shared
    return {
        "streams": list(streams),
        "means": means,
        "cursor": step.cursor,
        "tables": step.tables,
        "source": None if shared.source is None else cache.index(shared.source),
        "picks": shared.indices,
        "blocks": shared.blocks and list(shared.blocks),
    }


def _resume(carry: Carry, step: Step, cache: list[LayerCache]) -> tuple[Streams, list[mx.array]]:
    source = None if carry["source"] is None else cache[carry["source"]]
    step.shared = Shared(source, carry["picks"], carry["blocks"] and Candidates(*carry["blocks"]))
    step.tables = dict(carry["tables"])
    return Streams(*carry["streams"]), carry["means"]
