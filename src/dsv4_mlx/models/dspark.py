"""DSpark, the drafter of V4 0731 and V4.1: a few layers that guess a block of tokens at once."""

from __future__ import annotations

from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn

from ..cache import LayerCache, Step
from ..cache.layer import Sliding
from ..config import Config, Rope
from ..formats.matrix import Matrix
from ..layers.hyper import HyperConnection
from ..layers.linear import Norm, look_up, project
from ..ops.attend import KVView
from ..ops.cursor import join_cursor
from ..ops.hyper_mix import Streams
from .base import Model
from .drafter import Draft, Pick, draft_plan
from .v4.model import Block


@dataclass(frozen=True)
class Settings:
    """Named as in config.json, after `dspark_`."""

    block_size: int
    noise_token_id: int
    markov_rank: int
    target_layer_ids: tuple[int, ...]


class DSpark(nn.Module):
    reads_below = 0
    """0 if it reads the outputs of its target layers, and 1 if it reads their inputs."""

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
        self.settings = settings
        self.hidden_layers = tuple(n - self.reads_below for n in settings.target_layer_ids)

    def make_stage(self, config: Config) -> Block:
        return Block(config, draft_plan(config))

    def make_head(self, config: Config) -> nn.Module:
        return HyperConnection(config, head=True)

    def shares(self, streams: Streams, values: mx.array) -> mx.array:
        """Each stream's weight in the head's input, which the fused op does not give."""
        return self.mtp[-1].hc_head.shares(values, self.mtp[-1].norm)

    def make_cache(self, model: Model) -> list[LayerCache]:
        layout = model.layout(self.mtp[0])
        layout = replace(layout, window=layout.window + self.settings.block_size)
        return [LayerCache(layout, layout.empty(1)) for _ in self.mtp]

    def draft(
        self, model: Model, hidden: mx.array, step: Step, cache: list[LayerCache], pick: Pick
    ) -> Draft:
        """As `Drafter.draft`."""
        backend, first, last = step.backend, self.mtp[0], self.mtp[-1]
        means = hidden[:, :, model.config.hc_mult :].flatten(2)
        (context,) = project(backend, means, [first.main_proj])
        rows = project(backend, context, [s.attn.wkv for s in self.mtp], norm=first.main_norm)
        for stage, entry, kv in zip(self.mtp, cache, rows, strict=True):
            entry.slide(step, stage.plan.rope, kv, stage.attn.kv_norm.weight)

        size, token = self.settings.block_size, step.tokens[:, -1:]
        noise = mx.full((1, size - 1), self.settings.noise_token_id, token.dtype)
        cursor = mx.stack([step.cursor[:1].sum(axis=1), mx.array([size])], axis=1)
        block = Step(backend, mx.concatenate([token, noise], axis=1), join_cursor([cursor]), {})
        streams = model.embed_tokens(block)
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
        if "confidence_head" not in last:  # Some conversions leave it out.
            return Draft(mx.concatenate(tokens, 1), mx.concatenate(logits, 1))
        mixed = (self.shares(streams, values)[..., None] * values).sum(axis=2).astype(model.dtype)
        evidence = mx.concatenate([mixed, mx.concatenate(previous, axis=1)], axis=2)
        (confidence,) = project(backend, evidence, precise=[last.confidence_head.proj])
        return Draft(mx.concatenate(tokens, 1), mx.concatenate(logits, 1), confidence[..., 0])


class _Unmasked(LayerCache):
    """Every token of the block sees the whole window and the whole block.

    That is what the block's last position sees, with a window that is longer by the block. So each
    token attends as a batch row of its own at that position, with its own RoPE angle, and the
    causal kernel serves.
    """

    fuses = False

    def attend(
        self,
        step: Step,
        rope: Rope,
        q: mx.array,
        sinks: mx.array,
        window: KVView | Sliding,
        rows: mx.array | None,
        indices: mx.array | None,
        wo_a: Matrix | None = None,
    ) -> mx.array:
        assert isinstance(window, KVView) and wo_a is None
        size = q.shape[1]
        cursor = join_cursor([step.cursor[:1] + mx.array([size - 1, 1 - size])] * size)
        cos_sin = step.cos_sin(rope).swapaxes(0, 1)
        apart = Step(step.backend, step.tokens.T, cursor, {}, tables={rope: cos_sin})
        ring, new_kv = (
            mx.repeat(x, size, 0) for x in (self.arrays["window"], window.new_kv[:, -1:])
        )
        out = super().attend(apart, rope, q.swapaxes(0, 1), sinks, KVView(ring, new_kv), None, None)
        return out.swapaxes(0, 1)
