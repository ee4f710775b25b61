"""One layer of V4.1, whose Hyper-Connections read with the weights of the sublayer before."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ...backend import Backend
from ...cache import LayerCache, Step
from ...config import Config, LayerPlan
from ...config.v41 import Config41
from ...layers.experts import Router
from ...layers.hyper import mix_streams
from ...layers.linear import Norm
from ...ops.hyper_mix import Streams
from ..v4.model import Block
from .attention import SharedAttention
from .engram import Engram


class LaggedBlock(Block):
    """Early exit stops a prompt's tokens after `begin` of the decoder's first layer."""

    attention = SharedAttention
    before_engram = False
    """Whether the next layer has Engram, and so does the pending write in plain MLX."""

    def __init__(self, config: Config41, plan: LayerPlan, table: int | None = None) -> None:
        """`table` is the number of its Engram table, if it has one."""
        super().__init__(config, plan)
        self.engram, self.table = Engram(config) if plan.engram else None, table
        if config.vision:
            self.ffn.gate = VisionRouter(config, plan)

    def __call__(self, streams: Streams, step: Step, cache: LayerCache) -> Streams:
        return self.sublayers(*self.begin(streams, step, cache), step, cache)

    def begin(
        self, streams: Streams, step: Step, cache: LayerCache
    ) -> tuple[mx.array, mx.array, mx.array]:
        """Engram, the first Hyper-Connection, and the compressed rows that this layer makes."""
        if self.engram:
            rows = step.inputs[f"engram.{self.table}"]
            values = self.engram(streams.written(), rows, step)
            streams = Streams.of(values, streams.shares)
        values, x, mix = self.hc_attn(streams, self.attn_norm, step.backend)
        x = step.hook("attn.input", x)
        self.attn.make_rows(x, step, cache)
        return values, x, mix

    def _write(self, streams: Streams, backend: Backend) -> mx.array:
        return streams.written() if self.before_engram else super()._write(streams, backend)


class VisionRouter(Router):
    """An image's tokens choose their experts with a bias of their own."""

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__(config, plan)
        self.bias_vl = mx.zeros_like(self.bias)
        self.freeze(keys="bias_vl")

    def choice_bias(self, step: Step) -> mx.array:
        visual = step.inputs.get("visual")
        return self.bias if visual is None else mx.where(visual[..., None], self.bias_vl, self.bias)


class Collapse(nn.Module):
    """V4.1's head, which has no weights: the last sublayer has already derived its read weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        copies = config.hc_mult
        # The op also derives shares for a next sublayer, of which there is none.
        self._unused = mx.zeros((copies, copies * config.hidden_size)), mx.zeros(copies), mx.ones(1)
        self.rounds, self.eps, self.lagged = 0, config.hc_eps, True
        mx.eval(self._unused)

    def __call__(self, streams: Streams, norm: Norm, backend: Backend) -> tuple[mx.array, ...]:
        """The up-to-date streams, and the normed input of the head."""
        return mix_streams(self, streams, self._unused, norm, backend)
