"""One layer of V4.1, whose Hyper-Connections read with the weights of the sublayer before."""

from __future__ import annotations

import mlx.core as mx

from ...cache import LayerCache, Step
from ...config import LayerPlan
from ...config.v41 import Config41
from ...layers.block import Block
from ...ops.hyper_mix import Streams
from .attention import SharedAttention
from .engram import Engram


class LaggedBlock(Block):
    """It comes in two halves, because a prompt's early tokens stop between them."""

    attention = SharedAttention

    def __init__(self, config: Config41, plan: LayerPlan, table: int | None = None) -> None:
        """`table` is the number of its Engram table, if it has one."""
        super().__init__(config, plan)
        self.engram, self.table = Engram(config) if plan.engram else None, table
        if config.vision:
            self.ffn.gate.bias_vl = mx.zeros_like(self.ffn.gate.bias)
            self.ffn.gate.freeze(keys="bias_vl")

    def __call__(self, streams: Streams, step: Step, cache: LayerCache) -> Streams:
        return self.finish(*self.begin(streams, step, cache), step, cache)

    def begin(
        self, streams: Streams, step: Step, cache: LayerCache
    ) -> tuple[mx.array, mx.array, mx.array]:
        backend = step.backend
        backend.enter(self, step, cache)
        if self.engram:
            rows = step.inputs[f"engram.{self.table}"]
            values = self.engram(streams.written(), rows, step.inputs.get("visual"), backend)
            streams = Streams.of(values, streams.shares)
        values, x, mix = self.hc_attn(streams, self.attn_norm, backend)
        self.attn.make_rows(x, step, cache)
        return values, x, mix
