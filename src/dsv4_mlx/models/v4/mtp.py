"""The multi-token-prediction head of the first V4 release: one more layer, one token further."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ...cache import LayerCache, Step
from ...config import Config, LayerPlan
from ...layers.hyper import HyperConnection
from ...layers.linear import Norm, look_up, project
from ...ops.hyper_mix import Streams
from ..base import Model
from ..drafter import Draft, Pick
from .model import Block


class MTP(Block):
    hidden_layers: tuple[int, ...] = ()

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__(config, plan)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = Norm(hidden, eps), Norm(hidden, eps)
        self.e_proj = nn.Linear(hidden, hidden, bias=False)
        self.h_proj = nn.Linear(hidden, hidden, bias=False)
        self.hc_head = HyperConnection(config, head=True)
        self.norm = Norm(hidden, eps)

    def predict(
        self, trunk: mx.array, embedded: mx.array, step: Step, cache: LayerCache
    ) -> mx.array:
        """The model's final streams at t, and token t+1 embedded -> the head's input for t+2."""
        (carried,) = project(step.backend, trunk, [self.h_proj], norm=self.hnorm)
        (added,) = project(step.backend, embedded, [self.e_proj], norm=self.enorm)
        streams = self(Streams.of(carried + added[:, :, None]), step, cache)
        return self.hc_head(streams, self.norm, step.backend)[1]

    def make_cache(self, model: Model) -> list[LayerCache]:
        layout = model.layout(self)
        return [LayerCache(layout, layout.empty(1))]

    def draft(
        self, model: Model, hidden: mx.array, step: Step, cache: list[LayerCache], pick: Pick
    ) -> Draft:
        """As `Drafter.draft`."""
        embedded = look_up(model.embed, step.tokens, model.dtype)
        x = self.predict(hidden[:, :, : model.config.hc_mult], embedded, step, cache[0])
        (logits,) = project(step.backend, x[:, -1:], precise=[model.head])
        return Draft(pick(logits, 0), logits)
