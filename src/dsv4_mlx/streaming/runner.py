"""The runner of a streamed model: sweeps for long prompts, and segments for decode steps."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from ..backend import Backend
from ..backend.dry_run import DryRun
from ..cache import LayerCache, sequence
from ..hooks import Hooks
from ..runner import gradients
from ..runner.overlap import Overlap
from ..runner.prefill import PrefillPolicy
from ..runner.protocol import Output
from ..runner.runner import DECODE_TOKENS, Runner
from . import sweep
from .experts import WHOLE_FROM, refusal
from .segments import Segments


class StreamedRunner(Runner):
    def __init__(self, policy: PrefillPolicy | None = None) -> None:
        super().__init__(policy)
        self._segments = Segments()
        self.hash_tables: dict[int, np.ndarray] = {}

    def read(self, model: Any, tokens: mx.array, *rest: Any) -> Output:
        if model.training:
            raise refusal("Training")
        if gradients.in_transformation():
            raise refusal("A call inside mx.grad, mx.compile or mx.vmap")
        with model.streaming.in_use(0 if _dry(model) else tokens.size):
            return super().read(model, tokens, *rest)

    def catch_up(self, model: Any, *rest: Any) -> mx.array | None:
        with model.streaming.in_use(0):
            return super().catch_up(model, *rest)

    def _drop_if_edited(self, model: Any) -> None:
        self._segments.drop_if_edited(model)

    def _most_tokens(self, model: Any, hooks: Hooks) -> int:
        return sweep.SWEEP_TOKENS if _sweeps(model, hooks) else super()._most_tokens(model, hooks)

    def _defers(self, model: Any, *rest: Any) -> bool:
        # An early exit saves work only while its logits stay lazy, and here none can. The
        # approximate kind gives other logits, so it is kept for whoever asked for it.
        return model.early_exit != "exact" and super()._defers(model, *rest)

    def _compiles(self, *_: Any) -> bool:
        """No step can be one graph, since the host must see each layer's routing."""
        return False

    def _chunk(
        self,
        model: Any,
        backend: Backend,
        tokens: mx.array,
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        deferring: bool,
    ) -> Output:
        store, pairs = model.streaming.store, tokens.size * model.config.num_experts_per_tok
        sweeps = tokens.size > sweep.CHUNK and _sweeps(model, hooks)
        compiles = (
            tokens.shape[1] <= DECODE_TOKENS
            and super()._compiles(backend, tokens, cache, hooks)
            and not (hooks.editors or hidden_layers)
            and all(pairs <= pool.count for pool in store.pools)
        )
        if tokens.size < WHOLE_FROM and not (_dry(model) or store.rehearsing):
            model.streaming.stages.close()
            self._prefetch(model, tokens)
        if deferring or not (sweeps or compiles):
            return super()._chunk(model, backend, tokens, cache, hooks, hidden_layers, deferring)
        update = sequence.Update(cache, tokens, hooks.salt)
        overlap = Overlap(cache, update.work)
        if sweeps:
            output = sweep.sweep(model, tokens, update, overlap, hooks, hidden_layers)
        else:
            inputs = model.host_inputs(tokens, update.before)
            output = self._segments.run(model, tokens, update.lengths, update.work, inputs, overlap)
        return self._commit(cache, update, output)

    def _prefetch(self, model: Any, tokens: mx.array) -> None:
        """A hashed layer's experts follow from the token ids alone."""
        store = model.streaming.store
        hashed = [layer.ffn for layer in model.layers if layer.plan.hashed]
        ids = store.mailbox.fetch(tokens) if hashed else None
        for ffn in hashed:
            if ffn.layer not in self.hash_tables:
                # It is only a hint, so a table that is edited later does no harm.
                self.hash_tables[ffn.layer] = store.mailbox.fetch(ffn.gate.tid2eid)
            store.prefetch(ffn.layer, np.unique(self.hash_tables[ffn.layer][ids]))


def _dry(model: Any) -> bool:
    return isinstance(model.backend, DryRun)


def _sweeps(model: Any, hooks: Hooks) -> bool:
    """An eager hook must see each chunk go through every layer before the next begins."""
    return not (hooks.eager or _dry(model) or model.early_exit == "bounded")
