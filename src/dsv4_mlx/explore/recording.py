"""`record`: works out named values from the arguments and results of the ops that run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any

import mlx.core as mx
import numpy as np

from ..backend import Op
from ..cache import LayerCache, Step
from ..cache.history import History
from ..errors import Error
from ..models import Model
from ..ops.attend import Attend
from ..ops.compress import Compress, Pooling
from ..ops.engram import EngramGate
from ..ops.hyper_mix import Streams
from ..ops.index_scores import IndexScores
from ..ops.pool import Pool
from ..ops.route import Route
from ..ops.shortlist import rows_at
from ..progress import amount
from .attach import Hook, attach, detach, layers_of
from .catalog import name_of, names, split
from .trace import Pass, Segment, Trace

_ATTENTION = ("attn.weights.window", "attn.weights.compressed", "attn.weights.sink", "attn.shares")
_ATTENTION_TOKENS = 128
"""Attention weights are worked out for this many tokens at a time, to bound scratch memory."""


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
    return _recording(model, Trace(model.config, wanted), max_bytes)


@contextmanager
def _recording(model: Model, trace: Trace, max_bytes: float) -> Iterator[Trace]:
    recorder = _Recorder(model, trace, max_bytes)
    try:
        attach(model, recorder)
        yield trace
    finally:
        detach(model, recorder)


class _Recorder(Hook):
    def __init__(self, model: Model, trace: Trace, max_bytes: float) -> None:
        self._layers, self._trace, self._max_bytes = layers_of(model), trace, max_bytes
        self._first, self._last = min(self._layers), max(self._layers)
        self._reading: _Reading | None = None

    def enter(self, layer: int, step: Step, cache: LayerCache) -> None:
        if layer == self._first:
            self._reading = _Reading(self._trace, self._max_bytes, step, cache)
        if self._reading:
            self._reading.layer = layer

    def saw(self, op: Op, args: tuple[Any, ...], result: Any) -> None:
        reading = self._reading
        if reading is None:
            return
        if isinstance(op, IndexScores) and reading.wants("attn.index_scores"):
            rows = reading.step.extents[op.ratio].visible
            scores = _by_row(result, args[-1], op.block, rows) if op.block else result[..., :rows]
            reading.keep("attn.index_scores", scores)
        elif isinstance(op, EngramGate):
            reading.keep("engram.gates", result[1])
        elif isinstance(op, Route):
            reading.keep("ffn.experts", result[0])
            reading.keep("ffn.expert_weights", result[1])
        elif isinstance(op, Attend):
            _keep_attention(reading, op, *args)
        elif isinstance(op, Pool):
            values, gates, numbers, ring, cursor = args
            inputs = values, gates, mx.array(0), ring, cursor
            _keep_pooling(reading, "attn.pooling", op, numbers.shape[1], *inputs)
        elif isinstance(op, Compress):
            values, gates, ape, _, cos_sin, ring, cursor = args
            indexer = self._layers[reading.layer].attn.indexer
            keys = indexer and ape is indexer.compressor.ape
            kind = "attn.index_pooling" if keys else "attn.pooling"
            _keep_pooling(reading, kind, op, cos_sin.shape[1], values, gates, ape, ring, cursor)

    def tap(self, layer: int, sublayer: str, streams: Streams) -> Streams:
        if reading := self._reading:
            reading.keep(f"{sublayer}.output", streams.update)
            reading.keep(f"{sublayer}.write", streams.mix[:, :, 0])
            reading.keep(f"{sublayer}.mix", streams.mix[:, :, 1 : streams.values.shape[2] + 1])
            if reading.wants(f"{sublayer}.read"):
                reading.keep(f"{sublayer}.read", streams.shares)
            if sublayer == "ffn" and reading.wants("streams"):
                reading.keep("streams", streams.written())
            if sublayer == "ffn" and layer == self._last:
                self._reading = None
                reading.finish()
        return streams


def _by_row(scores: mx.array, blocks: mx.array, size: int, count: int) -> mx.array:
    """Scores within a shortlist, among those of all rows. The others were never scored."""
    rows = rows_at(blocks, size, mx.broadcast_to(mx.arange(scores.shape[-1]), scores.shape))
    rows = mx.where((rows >= 0) & (rows < count), rows, count)
    unscored = mx.full((*scores.shape[:2], count + 1), -mx.inf)
    return mx.put_along_axis(unscored, rows, scores, axis=-1)[..., :count]


def _keep_pooling(reading: _Reading, kind: str, op: Pooling, groups: int, *inputs: Any) -> None:
    values, gates, ape, ring, cursor = inputs
    if reading.wants(kind):
        weights = mx.zeros((values.shape[0], 0, op.span, op.rows.width))
        if groups:
            weights = op.pooling(mx.stack([values, gates], axis=2), ape, ring, cursor, groups)[0]
        reading.keep_groups(kind, weights, op.ratio)


def _keep_attention(reading: _Reading, op: Attend, q: mx.array, *rest: Any) -> None:
    cos_sin, sinks, view, cursor = rest
    reading.keep("attn.selected", view.indices)
    if not any(map(reading.wants, _ATTENTION)):
        return
    for start in range(0, q.shape[1], _ATTENTION_TOKENS):
        stop = min(start + _ATTENTION_TOKENS, q.shape[1])
        window, *middle, sink = op.weights(q, cos_sin, sinks, view, cursor, slice(start, stop))[0]
        compressed = middle[0] if middle else sink[..., :0]
        # The op weighs every row that any of these tokens sees. Each token has its own band.
        band = mx.arange(stop - start)[:, None] + mx.arange(op.window)
        window = mx.take_along_axis(window, band[None, :, None], axis=-1)
        shares = mx.stack([part.sum(axis=-1) for part in (window, compressed, sink)], axis=-1)
        for kind, value in zip(_ATTENTION, (window, compressed, sink[..., 0], shares), strict=True):
            reading.keep(kind, value)


class _Reading:
    """One pass in progress. It joins the trace only when whole, so all values stay in step."""

    def __init__(self, trace: Trace, max_bytes: float, step: Step, cache: LayerCache) -> None:
        self.step, self.layer = step, 0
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
            [history.tokens for history in cache.histories or map(History.blank, self._offsets)],
            {name: [] for name in trace},
        )

    def wants(self, kind: str) -> bool:
        return name_of(self.layer, kind) in self._done

    def keep(self, kind: str, value: mx.array) -> None:
        """`[batch, tokens, ...]`: the value for the next tokens of the chunk."""
        if self.wants(kind):
            name = name_of(self.layer, kind)
            done = self._done[name]
            self._done[name] += value.shape[1]
            start = self._pass.start + done
            counts = [max(length - done, 0) for length in self._lengths]
            self._add(name, value, [start] * len(counts), counts, start + value.shape[1])

    def keep_groups(self, kind: str, value: mx.array, ratio: int) -> None:
        """`[batch, groups, ...]`. Batch rows differ in how many of those groups they complete."""
        name = name_of(self.layer, kind)
        spans = zip(self._offsets, self._lengths, strict=True)
        counts = [(offset + length) // ratio - offset // ratio for offset, length in spans]
        starts = [self._groups_before(name, row) for row in range(len(counts))]
        self._add(name, value, starts, counts, max(map(int.__add__, starts, counts)))

    def finish(self) -> None:
        if missing := [name for name, pieces in self._pass.pieces.items() if not pieces]:
            raise Error(
                f"The {self.step.backend.name} backend ran no op that gives {missing[0]}. "
                "Load the model with backend='reference' to record it."
            )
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
