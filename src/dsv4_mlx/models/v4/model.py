"""DeepSeek V4 Flash and Pro: the forward pass, from token ids to logits.

Eager passes, compiled decode steps, pipeline stages and layer-by-layer runs all call `forward`.
A hook point, such as `step.hook(name, x)`, gives `x` back unless `record` or `edit` wants it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ...backend import Backend
from ...cache import LayerCache, Step
from ...config import Config, LayerPlan
from ...hooks import BEFORE_LAYERS
from ...layers.attention import Attention
from ...layers.experts import MoE
from ...layers.hyper import HyperConnection, hook_mix, hook_streams
from ...layers.linear import Norm, look_up, project
from ...ops.hyper_mix import Streams
from ...runner.protocol import Carry
from ..base import Model


class DeepseekV4(Model):
    def __init__(self, config: Config, **options: Any) -> None:
        super().__init__(config, **options)
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [self.make_layer(number) for number in range(config.num_hidden_layers)]
        self.hc_head = HyperConnection(config, head=True)
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.mtp: list[nn.Module] = []
        """The multi-token-prediction head, if the checkpoint has one. Only drafting runs it."""

    def make_layer(self, number: int) -> Block:
        return Block(self.config.of_layer(number), self.config.plan(number))

    def forward(
        self,
        step: Step,
        cache: Sequence[LayerCache],
        carry: Carry | None = None,
        layers: range | None = None,
        head: bool = True,
    ) -> Carry:
        """One chunk of tokens through the embedding, the layers and the head.

        To run only a part, pass the `carry` of the part before, the `layers` to run, and whether
        the `head` follows them.
        """
        step.layer = BEFORE_LAYERS
        streams, hidden, _ = Carry(self.embed_tokens(step)) if carry is None else carry

        for index in range(len(self.layers)) if layers is None else layers:
            step.layer = self.first_layer + index
            streams = self.layers[index](streams, step, cache[index])
            step.on_layer(index)
            if index in step.hidden_layers:
                hidden = (*hidden, streams.mean())
        if not head:
            return Carry(streams, hidden)

        final, x = self.hc_head(streams, self.norm, step.backend)
        (logits,) = project(step.backend, x, precise=[self.head])
        return Carry(streams, (final, *hidden), logits)

    def embed_tokens(self, step: Step) -> Streams:
        """Each of the residual streams starts as a copy of the token's embedding."""
        x = step.hook("embed", look_up(self.embed, step.tokens, self.dtype))
        return Streams.of(mx.repeat(x[:, :, None], self.config.hc_mult, axis=2))


class Block(nn.Module):
    """One layer: attention, then experts.

    Where a plain transformer has `x + f(norm(x))`, V4 has several residual streams and a
    Hyper-Connection, which reads `f`'s input from them and says how to mix its output back in.
    That write is left pending in `Streams`, so that the next Hyper-Connection does it in the same
    kernel as its own read.
    """

    attention: ClassVar[Any] = Attention
    sharding_group: mx.distributed.Group | None = None
    """Under tensor parallelism, the ranks whose outputs add up to each sublayer's."""

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        self.hc_attn = HyperConnection(config, lagged=plan.lagged)
        self.attn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.attn = self.attention(config, plan)
        self.hc_ffn = HyperConnection(config, lagged=plan.lagged)
        self.ffn_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.ffn = MoE(config, plan)
        self.plan = plan

    def __call__(self, streams: Streams, step: Step, cache: LayerCache) -> Streams:
        values, x, mix = self.hc_attn(streams, self.attn_norm, step.backend)
        return self.sublayers(values, step.hook("attn.input", x), mix, step, cache)

    def sublayers(
        self, values: mx.array, x: mx.array, mix: mx.array, step: Step, cache: LayerCache
    ) -> Streams:
        """The layer after its first Hyper-Connection, which gave these three."""
        streams = self._pending("attn", values, self.attn(x, step, cache), mix, step)
        router = self.ffn.gate.weight if step.fuses(step.backend.tuning.fused_router) else None
        values, x, mix, *logits = self.hc_ffn(streams, self.ffn_norm, step.backend, router)
        output = self.ffn(x, step, *logits)
        streams = self._pending("ffn", values, output, mix, step)
        return hook_streams(step, streams, self._write, self.plan.lagged)

    def _write(self, streams: Streams, backend: Backend) -> mx.array:
        """For hooks: the pending write, rounded as the next layer's Hyper-Connection would."""
        return self.hc_ffn(streams, self.ffn_norm, backend)[0]

    def _pending(
        self, name: str, values: mx.array, output: mx.array, mix: mx.array, step: Step
    ) -> Streams:
        """The streams, with a sublayer's output waiting to be written into them."""
        if self.sharding_group is not None:
            output = mx.distributed.all_sum(output, group=self.sharding_group)
        return Streams(values, step.hook(f"{name}.output", output), hook_mix(step, name, mix))

    def unfreeze(self, **options: Any) -> Block:
        """What only chooses experts stays frozen: an optimiser would turn their ids into floats."""
        super().unfreeze(**options)
        self.ffn.gate.freeze(keys=["tid2eid", "bias", "bias_vl"])
        return self
