"""DeepSeek V4 Flash and Pro."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ..backend import Backend
from ..cache import LayerCache, Layout, Step
from ..config import Config
from ..layers.block import Block
from ..layers.hyper import HyperConnection
from ..layers.linear import Norm, look_up, project
from ..ops.hyper_mix import Streams
from .driver import Driver
from .mtp import MTP


class Model(nn.Module):
    """A DeepSeek V4 language model. `dsv4_mlx.load` builds one from a checkpoint."""

    def __init__(
        self,
        config: Config,
        *,
        dtype: mx.Dtype = mx.float32,
        backend: Backend | None = None,
        round_trips: bool = True,
        mtp: bool = False,
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config, plan) for plan in config.plans]
        self.hc_head = HyperConnection(config, head=True)
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.mtp = [MTP(config, config.plan(config.num_hidden_layers))] if mtp else []
        self.config, self.dtype, self.round_trips = config, dtype, round_trips
        self.backend = backend or Backend()
        self._driver = Driver()

    def make_cache(self) -> list[LayerCache]:
        """An empty cache, one entry per layer."""
        return [LayerCache(self.layout(layer)) for layer in self.layers]

    def layout(self, layer: Block) -> Layout:
        return Layout.of(self.config, layer.plan, self.dtype, self.round_trips)

    def __call__(self, tokens: mx.array, cache: list[LayerCache] | None = None) -> mx.array:
        """Token ids `[batch, tokens]` -> float32 logits `[batch, tokens, vocabulary]`.

        With a cache, the tokens follow those that it has read, and it reads these too.
        """
        return self.read(tokens, cache)[0]

    def read(
        self, tokens: mx.array, cache: list[LayerCache] | None = None
    ) -> tuple[mx.array, mx.array]:
        """As a call, but also gives what a drafter goes on from, `[batch, tokens, ...]`."""
        return self._driver.feed(self, tokens, cache)

    def forward(self, step: Step, cache: list[LayerCache]) -> tuple[mx.array, mx.array]:
        """The logits of one chunk, and the final streams, from which a drafter goes on."""
        x = look_up(self.embed, step.tokens, self.dtype)
        streams = Streams.of(mx.repeat(x[:, :, None], self.config.hc_mult, axis=2))
        for layer, entry in zip(self.layers, cache, strict=True):
            streams = layer(streams, step, entry)
        values, x = self.hc_head(streams, self.norm, step.backend)
        return project(step.backend, x, precise=[self.head])[0], values
