"""Reads a long prompt layer by layer, so that each layer's experts come from disk only once."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from ..cache import Step, sequence
from ..cache.step import Mark
from ..hooks import Hooks
from ..ops.cursor import RING_SLACK
from ..runner.overlap import Overlap
from ..runner.protocol import Output
from .experts import SWEEPING

SWEEP_TOKENS = 1 << 15
"""The most tokens, over the whole batch, that share one read. Their streams stay in memory."""
CHUNK = 2048
"""How many of them pass through a layer together. It bounds scratch memory."""


def sweep(
    model: Any,
    tokens: mx.array,
    update: sequence.Update,
    overlap: Overlap,
    hooks: Hooks,
    hidden_layers: tuple[int, ...],
) -> Output:
    """What passing each chunk through all the layers would give, and the same cache."""
    work, size = update.work, max(1, CHUNK // len(tokens))
    starts = range(0, tokens.shape[1], size)
    steps = [_step(model, tokens[:, at : at + size], at, update, hooks) for at in starts]
    carries: list[Any] = [None] * len(steps)
    for index, entry in enumerate(work):
        model.streaming.report(index / len(work))
        for number, step in enumerate(steps):
            step.hidden_layers = hidden_layers
            span = range(index, index + 1)
            carries[number] = model.forward(step, work, carries[number], span, head=False)
            overlap.launch(span, carries[number], list(entry.marked.values()))
        # A snapshot is filed under its place in the whole call, not in its chunk.
        places = {(mark.row, mark.position): mark for mark in update.marks}
        entry.marked = {(places[at[:2]], name): part for (at, name), part in entry.marked.items()}
        mx.clear_cache()
    # The head stays lazy, since a prompt's logits are seldom wanted. It reads no slot.
    outputs = [
        model.forward(step, work, carry, range(0)).output()
        for step, carry in zip(steps, carries, strict=True)
    ]
    return Output(*(mx.concatenate(list(parts), 1) for parts in zip(*outputs, strict=True)))


def _step(model: Any, part: mx.array, start: int, update: sequence.Update, hooks: Hooks) -> Step:
    """The step for the chunk `part`, which follows `start` of the call's tokens."""
    done = [min(start, length) for length in update.lengths]
    lengths = [min(max(length - start, 0), part.shape[1]) for length in update.lengths]
    offsets = [history.length + n for history, n in zip(update.before, done, strict=True)]
    step = Step.at(model.backend, part, offsets, lengths, hooks=hooks, shared={SWEEPING: ()})
    histories = [history.cut_to(at) for history, at in zip(update.after, offsets, strict=True)]
    pairs = zip(histories, update.after, strict=True)
    step.inputs = model.host_inputs(part, [cut._replace(images=all.images) for cut, all in pairs])
    step.marks = [
        Mark(mark.row, mark.position, mark.tokens - start)
        for mark in update.marks
        if 0 < mark.tokens - start <= part.shape[1]
        and update.lengths[mark.row] - mark.tokens > RING_SLACK
    ]
    return step
