"""`record`: keeps the values at named hook points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Real

import mlx.core as mx
import numpy as np

from ..cache import Step
from ..cache.history import History
from ..cache.views import POOLING
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from ..progress import amount
from .attach import Block, layers_of
from .catalog import name_of, names, split
from .trace import Pass, Segment, Trace


def record(model: Model, *patterns: str, max_bytes: float = 2e9) -> AbstractContextManager[Trace]:
    """A `with` block that keeps named values from every call of the model inside it.

        with record(model, "layers.*.attn.selected") as trace:
            mlx_lm.generate(model, tokenizer, "It was")
        trace["layers.2.attn.selected"]  # [batch, tokens, k]

    Args:
        patterns: Names, with `*`, `?` and `[0-3]` as in a shell. `explore.names` lists them.
        max_bytes: A call that would take the trace past this raises, and is not kept.
    """
    wanted = names(model, *patterns)
    if not patterns:
        raise Error(
            'Say what to record, as in record(model, "layers.*.attn.selected"), or "*" for all. '
            "dsv4_mlx.explore.names(model) lists every name."
        )
    if not isinstance(max_bytes, Real) or not max_bytes > 0:
        raise Error(f"max_bytes is {max_bytes!r}. Give a positive number of bytes, such as 4e9.")
    trace = Trace(model.config, wanted)
    return Block(model, lambda: _Recorder(model, trace, max_bytes), trace)


class _Recorder(Hook):
    def __init__(self, model: Model, trace: Trace, max_bytes: float) -> None:
        self._layers, self._trace, self._max_bytes = layers_of(model), trace, max_bytes
        self._wanted = {split(name) for name in trace}

    def wants(self, layer: int, kind: str) -> bool:
        return (layer, kind) in self._wanted

    def begin(self, step: Step, histories: Sequence[History]) -> None:
        self._reading = _Reading(self._trace, self._max_bytes, step, histories)

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        layer = step.layer
        if kind in POOLING.values():
            self._reading.keep_groups(name_of(layer, kind), value, self._layers[layer].plan.ratio)
        else:
            self._reading.keep(name_of(layer, kind), value)
        return value

    def end(self) -> None:
        self._reading.finish()


class _Reading:
    """One pass in progress. It joins the trace only when whole, so all values stay in step."""

    def __init__(
        self, trace: Trace, max_bytes: float, step: Step, histories: Sequence[History]
    ) -> None:
        self._trace, self._max_bytes = trace, max_bytes
        self._shapes, self._nbytes = dict(trace._shapes), trace.nbytes
        self._done = dict.fromkeys(trace, 0)
        batch, count = step.tokens.shape
        self._offsets, self._lengths = _on_host(step.cursor)[:batch].T.tolist()
        real = np.arange(count) < np.array(self._lengths)[:, None]
        self._pass = Pass(
            trace._length,
            np.where(real, _on_host(step.tokens), -1),
            np.where(real, np.add.outer(self._offsets, np.arange(count)), -1),
            [history.tokens for history in histories],
            {name: [] for name in trace},
        )

    def keep(self, name: str, value: mx.array) -> None:
        """`[batch, tokens, ...]`: the value for the next tokens of the chunk."""
        done = self._done[name]
        self._done[name] += value.shape[1]
        start = self._pass.start + done
        counts = [max(length - done, 0) for length in self._lengths]
        self._add(name, value, [start] * len(counts), counts, start + value.shape[1])

    def keep_groups(self, name: str, value: mx.array, ratio: int) -> None:
        """`[batch, groups, ...]`. Batch rows differ in how many of those groups they complete."""
        spans = zip(self._offsets, self._lengths, strict=True)
        counts = [(offset + length) // ratio - offset // ratio for offset, length in spans]
        starts = [self._groups_before(name, row) for row in range(len(counts))]
        self._add(name, value, starts, counts, max(map(int.__add__, starts, counts)))

    def finish(self) -> None:
        self._trace._passes.append(self._pass)
        self._trace._shapes = self._shapes

    def _groups_before(self, name: str, row: int) -> int:
        for each in reversed(self._trace._passes):
            if row < len(pieces := each.pieces[name]):
                return pieces[row].start + len(pieces[row].values)
        return 0

    def _add(
        self, name: str, value: mx.array, starts: list[int], counts: list[int], stop: int
    ) -> None:
        before = self._shapes.get(name, (0,))
        reach = (value.shape[0], stop, *value.shape[2:])
        shape = self._shapes[name] = tuple(
            map(max, itertools.zip_longest(before, reach, fillvalue=0))
        )
        # Counted as joined, padding included, and before anything is computed.
        self._nbytes += 4 * (math.prod(shape) - math.prod(before))
        if self._nbytes > self._max_bytes:
            raise self._over_budget()
        values = _on_host(value)
        for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
            self._pass.pieces[name].append(Segment(row, start, values[row, :count]))

    def _over_budget(self) -> Error:
        sizes: dict[str, int] = {}
        for name, shape in self._shapes.items():
            sizes[split(name)[1]] = sizes.get(split(name)[1], 0) + math.prod(shape)
        return Error(
            f"This call would take the trace past its budget of {amount(self._max_bytes)}; "
            f"the largest part is {name_of('*', max(sizes, key=sizes.__getitem__))}. Record fewer "
            "names or layers, read the start of the text before the block, or raise max_bytes. "
            f"The trace keeps its first {self._pass.start} tokens."
        )


def _on_host(value: mx.array) -> np.ndarray:
    """Computed at once: left lazy, a value would keep the pass's inputs and the cache alive."""
    value = value.astype(mx.int32 if mx.issubdtype(value.dtype, mx.integer) else mx.float32)
    try:
        mx.eval(value)
    except ValueError as error:
        raise Error(
            f"Values cannot be recorded here: {error} "
            "Call the model outside mx.compile and mx.vmap."
        ) from None
    return np.array(value)
