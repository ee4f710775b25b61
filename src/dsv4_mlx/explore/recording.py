"""`record`: keeps the values at named hook points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache import Step
from ..cache.history import History
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from ..progress import amount, bar
from ..runner.gradients import WITH_A_CACHE, in_transformation, without_gradient
from .attach import Block
from .catalog import KINDS, name_of, names, split
from .prompts import Prompts, encode_all
from .trace import Pass, Segment, Trace


def record(model: Model, *patterns: str, max_bytes: float = 2e9) -> AbstractContextManager[Trace]:
    """A `with` block that keeps named values from every call of the model inside it.

        with record(model, "layers.*.attn.selected") as trace:
            mlx_lm.generate(model, tokenizer, prompt)
        trace["layers.2.attn.selected"]  # [batch, tokens, k]

    Args:
        patterns: Names, with `*`, `?` and `[0-3]` as in a shell. `explore.names` lists them.
        max_bytes: A call that would take the trace past this raises, and is not kept.
    """
    wanted = _checked(model, patterns, max_bytes)
    trace = Trace(model.config, wanted)
    return Block(model, partial(_Recorder, trace, max_bytes), trace)


def record_prompts(
    model: Model, tokenizer: Any, prompts: Prompts, *patterns: str, max_bytes: float = 2e9
) -> list[Trace]:
    """One trace for each prompt, which is read alone and from position 0.

    A prompt is text, token ids or chat messages, as in `Session`, so text gets BOS in front.
    `max_bytes` is for all the traces together.
    """
    wanted, traces, used = _checked(model, patterns, max_bytes), [], 0
    encoded = encode_all(model, tokenizer, prompts, "prompts")
    with bar("Recording", len(encoded), "prompt") as progress:
        for ids in encoded:
            trace = Trace(model.config, wanted)
            with Block(model, partial(_Recorder, trace, max_bytes, used), None):
                model(mx.array([ids]))
            traces.append(trace)
            used += trace.nbytes
            progress.update()
    return traces


def _checked(model: Model, patterns: Sequence[str], max_bytes: float) -> list[str]:
    """The names to record."""
    wanted = names(model, *patterns)
    if not patterns:
        raise Error(
            'Say what to record, as in record(model, "layers.*.attn.selected"), or "*" for all. '
            "dsv4_mlx.explore.names(model) lists every name."
        )
    if not isinstance(max_bytes, Real) or not max_bytes > 0:
        raise Error(f"max_bytes is {max_bytes!r}. Give a positive number of bytes, such as 4e9.")
    return wanted


class _Recorder(Hook):
    def __init__(self, trace: Trace, max_bytes: float, used_elsewhere: int = 0) -> None:
        """`used_elsewhere` is how much of `max_bytes` other traces have taken."""
        self._trace, self._max_bytes, self._used_elsewhere = trace, max_bytes, used_elsewhere
        self._wanted = {split(name) for name in trace}

    def wants(self, layer: int, kind: str) -> bool:
        return (layer, kind) in self._wanted

    def begin(self, step: Step, histories: Sequence[History]) -> None:
        self._pass = _OpenPass(self._trace, self._max_bytes, self._used_elsewhere, step, histories)

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        name = name_of(step.layer, kind)
        if KINDS[kind].by_row:
            self._pass.keep_rows(name, value, self._trace.config.plan(step.layer).ratio)
        else:
            self._pass.keep(name, value)
        return value

    def end(self) -> None:
        self._pass.finish()


class _OpenPass:
    """A forward pass in progress. It joins the trace only when whole, so values stay aligned."""

    def __init__(
        self,
        trace: Trace,
        max_bytes: float,
        used_elsewhere: int,
        step: Step,
        histories: Sequence[History],
    ) -> None:
        self._trace, self._max_bytes, self._used_elsewhere = trace, max_bytes, used_elsewhere
        self._shapes, self._nbytes = dict(trace._shapes), used_elsewhere + trace.nbytes
        self._tokens_kept = dict.fromkeys(trace, 0)
        self._prefixes = [history.tokens for history in histories]
        self._under_grad, self._has_gradients = in_transformation(), step.differentiable
        batch, count = step.tokens.shape
        self._offsets, self._lengths = _on_host(step.cursor)[:batch].T.tolist()
        real = np.arange(count) < np.array(self._lengths)[:, None]
        self._pass = Pass(
            trace._length,
            np.where(real, _on_host(step.tokens), -1),
            np.where(real, np.add.outer(self._offsets, np.arange(count)), -1),
            {name: [] for name in trace},
        )

    def keep(self, name: str, value: mx.array) -> None:
        """`[batch, tokens, ...]`: the value for the next tokens of the chunk."""
        done = self._tokens_kept[name]
        self._tokens_kept[name] += value.shape[1]
        start = self._pass.start + done
        counts = [max(length - done, 0) for length in self._lengths]
        self._add(name, value, [start] * len(counts), counts, start + value.shape[1])

    def keep_rows(self, name: str, value: mx.array, ratio: int) -> None:
        """`[batch, compressed rows, ...]`. Sequences differ in how many of those they complete."""
        spans = zip(self._offsets, self._lengths, strict=True)
        counts = [(offset + length) // ratio - offset // ratio for offset, length in spans]
        starts = [self._rows_before(name, row) for row in range(len(counts))]
        stop = max(start + count for start, count in zip(starts, counts, strict=True))
        self._add(name, value, starts, counts, stop)

    def finish(self) -> None:
        self._trace._append(self._pass, self._shapes, self._prefixes)

    def _rows_before(self, name: str, batch_row: int) -> int:
        for each in reversed(self._trace._passes):
            if batch_row < len(segments := each.segments[name]):
                return segments[batch_row].start + len(segments[batch_row].values)
        return 0

    def _add(
        self, name: str, value: mx.array, starts: list[int], counts: list[int], stop: int
    ) -> None:
        """Keep `counts[b]` entries of batch row b from `starts[b]` on. None goes past `stop`."""
        before = self._shapes.get(name, (0,))
        needed = (value.shape[0], stop, *value.shape[2:])
        shape = self._shapes[name] = tuple(
            map(max, itertools.zip_longest(before, needed, fillvalue=0))
        )
        # The budget counts the joined value with its padding, and is checked before computing.
        self._nbytes += 4 * (math.prod(shape) - math.prod(before))
        if self._nbytes > self._max_bytes:
            raise self._over_budget()
        values = _on_host(value)
        attached = self._under_grad and values.dtype == np.float32
        if attached and not self._has_gradients:
            value = without_gradient(value, WITH_A_CACHE)
        for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
            differentiable = value[row, :count].astype(mx.float32) if attached else None
            segment = Segment(row, start, values[row, :count], differentiable)
            self._pass.segments[name].append(segment)

    def _over_budget(self) -> Error:
        sizes: dict[str, int] = {}
        for name, shape in self._shapes.items():
            sizes[split(name)[1]] = sizes.get(split(name)[1], 0) + math.prod(shape)
        largest = name_of("*", max(sizes, key=sizes.__getitem__))
        if self._used_elsewhere:
            return Error(
                f"The traces would pass their budget of {amount(self._max_bytes)}; the largest "
                f"part is {largest}. Record fewer names, layers or prompts, or raise max_bytes."
            )
        return Error(
            f"This call would take the trace past its budget of {amount(self._max_bytes)}; "
            f"the largest part is {largest}. Record fewer "
            "names or layers, read the start of the text before the block, or raise max_bytes. "
            f"The trace keeps its first {self._pass.start} tokens."
        )


def _on_host(value: mx.array) -> np.ndarray:
    """Evaluated at once, since a lazy value would keep the pass's inputs and the cache alive."""
    value = value.astype(mx.int32 if mx.issubdtype(value.dtype, mx.integer) else mx.float32)
    try:
        mx.eval(value)
    except ValueError as error:
        raise Error(
            f"Values cannot be recorded here: {error} "
            "Call the model outside mx.compile and mx.vmap."
        ) from None
    return np.array(value)
