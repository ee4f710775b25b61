"""Runs a model over a cache: cuts the tokens into chunks, runs each, and commits the result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from ..backend import Backend
from ..backend.residency import wire_memory
from ..cache import LayerCache, Step, sequence
from ..cache.history import History
from ..hooks import Hooks
from ..ops.cursor import RING_SLACK
from ..ops.index_scores import KEY_BLOCK
from . import gradients
from .arguments import CacheCheck, tokens_to_reread
from .graphs import Graphs
from .overlap import Overlap
from .prefill import PrefillPolicy
from .protocol import Output, Runnable

CHUNK = 4096
"""The most tokens, over the whole batch, in one pass. It bounds scratch memory."""
DECODE_TOKENS = 8
"""A call with up to this many tokens a sequence is a decode step, with or without drafts."""
THROTTLED_FROM = 512
"""From this many tokens on, a pass is computed while it is built, two layers at a time."""
_REREAD = 2048
"""Tokens in one pass when a trimmed cache is recomputed."""


class Runner:
    def __init__(self, policy: PrefillPolicy | None = None) -> None:
        self.policy = policy or PrefillPolicy()
        self._graphs, self._check = Graphs(), CacheCheck()

    def __deepcopy__(self, memo: dict[int, Any]) -> Runner:
        return type(self)(self.policy)

    def read(
        self,
        model: Runnable,
        tokens: mx.array,
        cache: list[LayerCache] | None,
        hidden_layers: tuple[int, ...],
    ) -> Output:
        """As `Model.read`."""
        wire_memory()
        tokens, hooks, kept = tokens.astype(mx.int32), model.hooks, cache is not None
        # Kernels have no gradients, so under mx.grad the references run, whatever the backend.
        transformed = gradients.in_transformation()
        differentiating = transformed and gradients.has_values(tokens)
        backend = model.backend.without_kernels() if differentiating else model.backend
        if not kept and (model.training or backend.target is None):
            step, cache = differentiable_pass(model, tokens, hidden_layers)
            return self._eager(model, step, cache, (History(),) * len(tokens))
        cache = model.make_cache() if cache is None else cache
        self._check(model, cache, tokens.shape[0])
        size, chunks = max(1, self._most_tokens(model, hooks) // tokens.shape[0]), []
        if tokens.shape[1] > DECODE_TOKENS or not cache[0].offset:
            self._drop_if_edited(model)
        for start in range(0, tokens.shape[1], size):
            part = tokens if tokens.shape[1] <= size else tokens[:, start : start + size]
            deferring = kept and not transformed and self._defers(model, part, cache, hooks)
            self._catch_up(model, cache, hooks, hidden_layers, deferring)
            chunks.append(self._chunk(model, backend, part, cache, hooks, hidden_layers, deferring))
        output = chunks[0]
        if len(chunks) > 1:
            output = Output(*(mx.concatenate(list(each), 1) for each in zip(*chunks, strict=True)))
        if transformed and (model.round_trips or model.backend.target):
            reason = gradients.WITH_A_CACHE if kept else gradients.ON_KERNELS
            output = Output(*(gradients.without_gradient(each, reason) for each in output))
        return output

    def catch_up(
        self, model: Runnable, cache: list[LayerCache], hidden_layers: tuple[int, ...]
    ) -> mx.array | None:
        """As `Model.catch_up`."""
        wire_memory()
        self._check(model, cache, None)
        self._drop_if_edited(model)
        return self._catch_up(model, cache, model.hooks, hidden_layers, deferring=False)

    def _drop_if_edited(self, model: Runnable) -> None:
        self._graphs.drop_if_edited(model)

    def _most_tokens(self, model: Runnable, hooks: Hooks) -> int:
        return CHUNK

    def _defers(
        self, model: Runnable, tokens: mx.array, cache: list[LayerCache], hooks: Hooks
    ) -> bool:
        return self.policy.defers(model, tokens, cache, hooks)

    def _chunk(
        self,
        model: Runnable,
        backend: Backend,
        tokens: mx.array,
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        deferring: bool,
    ) -> Output:
        # The pass works on a copy of the cache, so an error or Ctrl-C leaves the cache as it was.
        update = sequence.Update(cache, tokens, hooks.salt)
        work, overlap = update.work, Overlap(cache, update.work)
        inputs = model.host_inputs(tokens, update.before)
        count = tokens.shape[1]
        if self._compiles(backend, tokens, cache, hooks) and not deferring:
            # Plain decoding builds the next step while this one runs. A step that verifies drafts,
            # or that needs its tokens on the host, must be waited for, so it is launched in stages.
            launch = overlap.launch if count > 1 or inputs else None
            output = self._graphs.run(
                model, tokens, update.lengths, work, hooks, hidden_layers, inputs, launch
            )
        else:
            step = Step.at(backend, tokens, work[0].offsets, update.lengths)
            step.hooks, step.hidden_layers, step.inputs = hooks, hidden_layers, inputs
            step.marks = [m for m in update.marks if update.lengths[m.row] - m.tokens > RING_SLACK]
            if tokens.size >= THROTTLED_FROM:
                step.on_layer = overlap.launch_and_throttle
            elif count > DECODE_TOKENS and backend.compiles:
                # Building a short turn takes the host about as long as the GPU takes to run it.
                step.on_layer = lambda index: overlap.launch(range(index, index + 1))
            if deferring:
                output, update.after[0] = self.policy.prefill(model, step, work, update.after[0])
            else:
                output = self._eager(model, step, work, update.before)
        return self._commit(cache, update, output)

    def _commit(self, cache: list[LayerCache], update: sequence.Update, output: Output) -> Output:
        # Whoever evaluates the logits then evaluates the cache, or its graph would grow unseen.
        # The hidden states are not tied to it: a caller that kept them lazy would hold the buffers.
        logits = mx.depends(output.logits, update.finish())
        sequence.commit(cache, update.work)
        return Output(logits, output.hidden)

    def _compiles(
        self, backend: Backend, tokens: mx.array, cache: list[LayerCache], hooks: Hooks
    ) -> bool:
        """Whether this pass replays a compiled graph."""
        # Each length takes a trace. Of the longer calls, only a pass with the most drafts recurs.
        count = tokens.shape[1]
        recurs = count <= DECODE_TOKENS or (count == RING_SLACK and cache[0].offset > 0)
        few = recurs and tokens.size <= backend.tuning.compiled_tokens
        # Under the caller's own mx.compile, the weights may be tracers and not constants.
        return few and backend.compiles and not (hooks.eager or gradients.in_transformation())

    def _eager(
        self, model: Runnable, step: Step, cache: list[LayerCache], histories: Sequence[History]
    ) -> Output:
        for observer in step.hooks.observers:
            observer.begin(step, histories)
        output = self._forward(model, step, cache)
        for observer in step.hooks.observers:
            observer.end()
        return output

    def _forward(self, model: Runnable, step: Step, cache: list[LayerCache]) -> Output:
        return model.forward(step, cache).output()

    def _catch_up(
        self,
        model: Runnable,
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        deferring: bool,
    ) -> mx.array | None:
        """Recompute the sequences that are behind, each alone, so that the others cost nothing."""
        behind = [
            self.policy.is_behind(history, hooks, hidden_layers, deferring)
            for history in cache[0].histories
        ]
        if not any(behind):
            return None
        rows, hooks, hidden = sequence.split(cache), hooks.unobserved(), None
        for row in (row for row, due in zip(rows, behind, strict=True) if due):
            reread = partial(self._reread, model, row, hooks, hidden_layers)
            hidden = self.policy.catch_up(model, row, hooks, hidden_layers, reread)
        sequence.rejoin(cache, rows)
        return hidden if len(rows) == 1 else None

    def _reread(
        self,
        model: Runnable,
        row: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        history: History,
        start: int,
        deferring: bool,
    ) -> None:
        tokens = tokens_to_reread(model, history, start, hooks.salt)
        for at in range(0, len(tokens), _REREAD):
            part = mx.array(tokens[None, at : at + _REREAD])
            self._chunk(model, model.backend, part, row, hooks, hidden_layers, deferring)
            mx.eval([entry.state for entry in row])


def differentiable_pass(
    model: Runnable, tokens: mx.array, hidden_layers: tuple[int, ...] = ()
) -> tuple[Step, list[LayerCache]]:
    """The arguments of `model.forward` for whole sequences on the reference ops.

    Kernels have no gradients, and neither do packed rows.
    """
    batch, count = tokens.shape
    cache = [LayerCache(model.layout(layer).differentiable()) for layer in model.layers]
    for entry in cache:
        entry.reserve(batch, count, growth=4 * KEY_BLOCK)
    step = Step.at(model.backend.without_kernels(), tokens, [0] * batch, [count] * batch)
    step.hooks, step.hidden_layers, step.differentiable = model.hooks, hidden_layers, True
    step.inputs = model.host_inputs(tokens, (History(),) * batch)
    return step, cache
