"""One layer: attention, then experts, each between a read and a write of the streams."""

from __future__ import annotations

from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ..cache import LayerCache, Step
from ..config import Config, LayerPlan
from ..ops.hyper_mix import Streams
from .attention import Attention
from .experts import MoE
from .hyper import HyperConnection
from .linear import Norm


class Block(nn.Module):
    attention: ClassVar[Any] = Attention

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        self.hc_attn = HyperConnection(config, lagged=plan.lagged)
        self.attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.attn = self.attention(config, plan)
        self.hc_ffn = HyperConnection(config, lagged=plan.lagged)
        self.ffn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.ffn = MoE(config, plan)
        self.plan = plan

    def unfreeze(self, **options: Any) -> Block:
        """What only chooses experts stays frozen: an optimiser would turn their ids into floats."""
        super().unfreeze(**options)
        self.ffn.gate.freeze(keys=["tid2eid", "bias", "bias_vl"])
        return self

    def __call__(self, streams: Streams, step: Step, cache: LayerCache) -> Streams:
        step.backend.enter(self, step, cache)
        values, x, mix = self.hc_attn(streams, self.attn_norm, step.backend)
        return self.finish(values, x, mix, step, cache)

    def finish(
        self, values: mx.array, x: mx.array, mix: mx.array, step: Step, cache: LayerCache
    ) -> Streams:
        """Go on from what `hc_attn` gave."""
        backend = step.backend
        streams = backend.tap(self, "attn", Streams(values, self.attn(x, step, cache), mix))
        values, x, mix = self.hc_ffn(streams, self.ffn_norm, backend)
        return backend.tap(self, "ffn", Streams(values, self.ffn(x, step), mix))
