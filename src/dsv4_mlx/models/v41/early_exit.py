"""Early exit: V4.1's prompt tokens stop after the encoder, and the decoder reads only the tail.

Each decoder layer looks one window back, so the decoder as a whole reaches `lag` tokens back. A
long call runs the encoder and leaves its output in the history, as a `Backlog`. Its logits stay
lazy, on a graph that runs the decoder over that backlog: they are right if the caller looks at
them, and cost nothing if not, which is how mlx-lm reads a prompt. The first short call, or
`model.catch_up`, then fills the decoder's windows from the last `lag` tokens.

A backlog is not saved. A cache that is saved with one must read its tail again when it is loaded,
so call `model.catch_up(cache)` first. Snapshots leave the decoder's windows out as well, so a long
trim reads `lag` more tokens again than in V4.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import mlx.core as mx

from ...cache import LayerCache, Step, fork, sequence
from ...cache.history import History
from ...cache.step import OnLayer
from ...errors import Error
from ...hooks import Hooks
from ...ops.cursor import RING_SLACK
from ...ops.hyper_mix import Streams
from ...runner.overlap import Overlap
from ...runner.prefill import PrefillPolicy, Reread
from ...runner.protocol import Carry, Output
from ..base import EARLY_EXITS
from .backlog import Backlog
from .inputs import in_images

_HELD_BACK = 4
"""Encoder layers that take the GPU about as long as the whole decoder's graph takes the host."""
_SHED_EVERY = 3
"""Decoder layers between one shortening of the tail and the next, which costs the host a little."""


def lag(model: Any) -> int:
    """How many tokens, the current one included, the decoder reads to give one token's logits."""
    if model.early_exit not in EARLY_EXITS:
        raise Error(f"early_exit is {model.early_exit!r}. Choose one of {', '.join(EARLY_EXITS)}.")
    layers = 1 if model.early_exit == "bounded" else len(model.layers) - model.decoder_start
    return layers * (model.config.sliding_window - 1) + 1


class EarlyExit(PrefillPolicy):
    def defers(self, model: Any, tokens: mx.array, cache: list[LayerCache], hooks: Hooks) -> bool:
        (batch, count), first = tokens.shape, cache[0]
        if batch > 1 or count <= max(model.config.sliding_window, RING_SLACK):
            return False
        padded = first.unpadded is not None and first.unpadded[0] < count
        return not (padded or hooks.eager or model.training or model.early_exit == "off")

    def prefill(
        self, model: Any, step: Step, cache: list[LayerCache], after: History
    ) -> tuple[Output, History]:
        start = after.length - step.tokens.shape[1]
        backlog = after.deferred or Backlog(start, True, step.hooks, step.hidden_layers)
        step.on_layer = _spread(step.on_layer, model.decoder_start, len(cache) - 1)
        backlog = backlog.plus(_encode(model, step, cache))
        output = _decode(model, fork(cache), after, backlog, start + 1, start, step.on_layer)
        return output, after._replace(deferred=backlog.since(after.floor - lag(model)))

    def is_behind(
        self, history: History, hooks: Hooks, hidden_layers: tuple[int, ...], deferring: bool
    ) -> bool:
        if history.stale or (backlog := history.deferred) is None:
            return history.stale
        alike = (backlog.hooks.salt, backlog.hidden_layers) == (hooks.salt, hidden_layers)
        return not (deferring and alike and backlog.end == history.length)

    def catch_up(
        self,
        model: Any,
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        reread: Reread,
    ) -> mx.array | None:
        history = sequence.history_of(cache)
        if history.stale:
            start = history.last_snapshot(history.length - RING_SLACK - lag(model))
            sequence.restore_snapshot(cache, start)
            sequence.defer(cache, Backlog(start, False, hooks, hidden_layers))
            reread(history, start, True)
            history = sequence.history_of(cache)
        hidden = None
        if history.length:
            # Short trims go back as far as `floor`, so the windows must be right from there on.
            first = history.length - model.config.sliding_window - RING_SLACK
            launch, backlog = Overlap(cache, cache).launch_and_throttle, history.deferred
            hidden = _decode(model, cache, history, backlog, history.floor, first, launch).hidden
            mx.eval(hidden, [entry.arrays for entry in cache])
        sequence.defer(cache, None)
        return hidden


def _encode(model: Any, step: Step, cache: list[LayerCache]) -> list[mx.array]:
    """The forward pass as far as the last compressed rows, which the decoder's first layer makes.

    It gives that layer's first Hyper-Connection's results, then the hidden states so far.
    """
    first = model.decoder_start
    streams, hidden, _ = model.forward(step, cache, layers=range(first), head=False)
    step.layer = first
    begun = model.layers[first].begin(streams, step, cache[first])
    step.on_layer(first)
    return [*begun, *hidden]


def _decode(
    model: Any,
    cache: list[LayerCache],
    history: History,
    backlog: Backlog,
    length: int,
    first: int,
    on_layer: OnLayer,
) -> Output:
    """Run the decoder to the end of `history`, so that it is right for any `length` from that on.

    The output begins at position `first`, or with the first token that is read. `cache` is updated.
    """
    start, stop = max(backlog.start, length - lag(model)), history.length
    ids = history.tokens.last(stop - start)
    step = Step.at(model.backend, mx.array(ids[None]), [start], [stop - start])
    step.hooks, step.hidden_layers, step.on_layer = backlog.hooks, backlog.hidden_layers, on_layer
    step.ringless = start > backlog.start or not backlog.joined
    if (visual := in_images(model, history, ids, start)).any():
        step.inputs = {"visual": mx.array(visual[None])}
    for entry in cache:
        entry.reserve(1, 0)  # A row that was taken from a batch has no room to spare.

    values, x, mix, *hidden = backlog.between(start, stop)
    step.layer = index = model.decoder_start
    streams = model.layers[index].sublayers(values, x, mix, step, cache[index])
    carry = Carry(streams, (*hidden, *[streams.mean()] * (index in step.hidden_layers)))
    unwanted = max(first - start, 0)
    for at in range(index + 1, len(cache), _SHED_EVERY):
        # Each layer looks one window back, so the higher ones need ever fewer tokens.
        reach = (len(cache) - at) * (model.config.sliding_window - 1)
        if unwanted > reach:
            step, carry, unwanted = *_without_first(unwanted - reach, step, carry), reach
        layers = range(at, min(at + _SHED_EVERY, len(cache)))
        carry = model.forward(step, cache, carry, layers, head=False)
    step, carry = _without_first(unwanted, step, carry)
    return model.forward(step, cache, carry, range(0)).output()


def _without_first(count: int, step: Step, carry: Carry) -> tuple[Step, Carry]:
    """The same pass without its first `count` tokens, for layers that make no compressed rows."""
    if not count:
        return step, carry
    by_token = {n: step.shared[n][:, count:] for n in ("indices", "candidates") if n in step.shared}
    step = replace(
        step,
        tokens=step.tokens[:, count:],
        cursor=step.cursor + mx.array([count, -count]),
        tables={},
        inputs={name: values[:, count:] for name, values in step.inputs.items()},
        shared=step.shared | by_token,
        ringless=True,
    )
    streams = Streams(*(part[:, count:] for part in carry.streams))
    return step, Carry(streams, tuple(hidden[:, count:] for hidden in carry.hidden))


def _spread(launch: OnLayer, split: int, last: int) -> OnLayer:
    """Hold the encoder's last layers back, so that the GPU has work while the decoder is built."""
    first, launched = max(split - _HELD_BACK, 0), -1

    def on_layer(index: int) -> None:
        nonlocal launched
        due = min(index, first + (index - first) * (split - first) // max(last - first, 1))
        while launched < due:
            launched += 1
            launch(launched)

    return on_layer
