"""DSpark, the drafter of V4 0731 and V4.1: a few layers that guess a block of tokens at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn

from ..cache import LayerCache, Step
from ..config import Config, Rope
from ..config.v41 import Config41
from ..layers.block import Block
from ..layers.hyper import Collapse, HyperConnection
from ..layers.linear import Norm, look_up, project
from ..ops.attend import KVView
from ..ops.cursor import join_cursor
from ..ops.hyper_mix import Streams
from .drafter import Draft, Pick, draft_plan
from .v41.block import LaggedBlock

if TYPE_CHECKING:
    from .v4.model import Model


@dataclass(frozen=True)
class Settings:
    """Named as in config.json, after `dspark_`."""

    block_size: int
    noise_token_id: int
    markov_rank: int
    target_layer_ids: tuple[int, ...]


class DSpark(nn.Module):
    def __init__(self, config: Config, settings: Settings, stages: int) -> None:
        super().__init__()
        hidden, eps, rank = config.hidden_size, config.rms_norm_eps, settings.markov_rank
        self.mtp = [self.make_stage(config) for _ in range(stages)]
        first, last = self.mtp[0], self.mtp[-1]
        first.main_proj = nn.Linear(len(settings.target_layer_ids) * hidden, hidden, bias=False)
        first.main_norm = Norm(hidden, eps)
        last.hc_head, last.norm = self.make_head(config), Norm(hidden, eps)
        last.markov_head, last.confidence_head = nn.Module(), nn.Module()
        last.markov_head.markov_w1 = nn.Embedding(config.vocab_size, rank)
        last.markov_head.markov_w2 = nn.Linear(rank, config.vocab_size, bias=False)
        last.confidence_head.proj = nn.Linear(hidden + rank, 1, bias=False)
        self.settings, self.taps = settings, settings.target_layer_ids

    def make_stage(self, config: Config) -> Block:
        return Block(config, draft_plan(config))

    def make_head(self, config: Config) -> nn.Module:
        return HyperConnection(config, head=True)

    def shares(self, streams: Streams, values: mx.array) -> mx.array:
        """Each stream's weight in the head's input, which the fused op does not give."""
        head, eps = self.mtp[-1].hc_head, self.mtp[-1].norm.eps
        normed = mx.fast.rms_norm(values.astype(mx.float32).flatten(2), None, eps)
        logits = normed @ head.fn.astype(mx.float32).T
        return mx.sigmoid(head.scale * logits + head.base) + head.eps

    def make_cache(self, model: Model) -> list[LayerCache]:
        layout = model.layout(self.mtp[0])
        layout = replace(layout, window=layout.window + self.settings.block_size)
        return [LayerCache(layout, layout.empty(1)) for _ in self.mtp]

    def draft(
        self, model: Model, features: mx.array, step: Step, cache: list[LayerCache], pick: Pick
    ) -> Draft:
        """As `Drafter.draft`."""
        backend, first, last = step.backend, self.mtp[0], self.mtp[-1]
        means = features[:, :, model.config.hc_mult :].flatten(2)
        (context,) = project(backend, means, [first.main_proj])
        rows = project(backend, context, [s.attn.wkv for s in self.mtp], norm=first.main_norm)
        for stage, entry, kv in zip(self.mtp, cache, rows, strict=True):
            entry.slide(step, stage.plan.rope, kv, stage.attn.kv_norm.weight)

        size, token = self.settings.block_size, step.tokens[:, -1:]
        noise = mx.full((1, size - 1), self.settings.noise_token_id, token.dtype)
        cursor = mx.stack([step.cursor[:1].sum(axis=1), mx.array([size])], axis=1)
        block = Step(backend, mx.concatenate([token, noise], axis=1), join_cursor([cursor]), {})
        streams = model.embedded(block)
        for stage, entry in zip(self.mtp, cache, strict=True):
            # On a copy, since the block's rows are not kept.
            streams = stage(streams, block, _Unmasked(entry.layout, dict(entry.arrays)))
        values, x = last.hc_head(streams, last.norm, backend)
        (base,) = project(backend, x, precise=[model.head])

        # The slots are blind to each other's picks, so a low-rank bigram table ties them together.
        tokens, logits, previous = [], [], []
        for slot in range(size):
            previous.append(look_up(last.markov_head.markov_w1, token, model.dtype))
            (bias,) = project(backend, previous[-1], precise=[last.markov_head.markov_w2])
            logits.append(base[:, slot : slot + 1] + bias)
            tokens.append(token := pick(logits[-1], slot))
        mixed = (self.shares(streams, values)[..., None] * values).sum(axis=2).astype(model.dtype)
        evidence = mx.concatenate([mixed, mx.concatenate(previous, axis=1)], axis=2)
        (confidence,) = project(backend, evidence, precise=[last.confidence_head.proj])
        return Draft(mx.concatenate(tokens, 1), mx.concatenate(logits, 1), confidence[..., 0])


class DSpark41(DSpark):
    def __init__(self, config: Config41, settings: Settings, stages: int) -> None:
        fewer = replace(
            config,
            n_routed_experts=config.dspark_n_routed_experts or config.n_routed_experts,
            num_experts_per_tok=config.dspark_num_experts_per_tok or config.num_experts_per_tok,
        )
        super().__init__(fewer, settings, stages)
        # It reads the inputs of its target layers.
        self.taps = tuple(layer - 1 for layer in settings.target_layer_ids)

    def make_stage(self, config: Config) -> Block:
        assert isinstance(config, Config41)
        return LaggedBlock(config, replace(draft_plan(config), lagged=True))

    def make_head(self, config: Config) -> nn.Module:
        return Collapse(config)

    def shares(self, streams: Streams, values: mx.array) -> mx.array:
        return streams.shares


class _Unmasked(LayerCache):
    """Every token of the block sees the whole window and the whole block.

    That is what the block's last position sees, with a window that is longer by the block. So each
    token attends as a batch row of its own at that position, turned by its own angle, and the
    causal kernel serves.
    """

    def attend(
        self,
        step: Step,
        rope: Rope,
        q: mx.array,
        sinks: mx.array,
        window: KVView,
        indices: mx.array | None,
    ) -> mx.array:
        size = q.shape[1]
        cursor = join_cursor([step.cursor[:1] + mx.array([size - 1, 1 - size])] * size)
        cos_sin = step.cos_sin(rope).swapaxes(0, 1)
        apart = Step(step.backend, step.tokens.T, cursor, {}, {rope: cos_sin})
        ring, new_kv = (
            mx.repeat(x, size, 0) for x in (self.arrays["window"], window.new_kv[:, -1:])
        )
        out = super().attend(apart, rope, q.swapaxes(0, 1), sinks, KVView(ring, new_kv), indices)
        return out.swapaxes(0, 1)
