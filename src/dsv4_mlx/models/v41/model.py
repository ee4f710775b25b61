"""DeepSeek V4.1 Flash. It runs V4's `forward`, over layers of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...cache import Step
from ...cache.history import History
from ...cache.layout import Layout, SharedLayout
from ...config.v41 import Config41
from ...layers.linear import look_up
from ...ops.hyper_mix import Streams
from ...runner.runner import Runner
from ..v4.model import Block, DeepseekV4
from .block import Collapse, LaggedBlock
from .early_exit import EarlyExit
from .inputs import HostInputs
from .ngrams import NGrams
from .vision import add_tower


class DeepseekV41(DeepseekV4):
    """An encoder, then a decoder whose layers all read the compressed rows of its first one."""

    config: Config41
    ngrams: NGrams | None = None
    """The Engram tables. They stay on disk, so they are not parameters."""

    def __init__(self, config: Config41, **options: Any) -> None:
        super().__init__(config, **options)
        self.hc_head = Collapse(config)
        if config.vision:
            add_tower(self, config)
        self.decoder_start = config.kv_source_layer_ids[-1]
        self._inputs = HostInputs()
        if config.exits_early:
            self.runner = Runner(EarlyExit())
        else:
            self.early_exit = "off"

    def use_tables(self, ngrams: NGrams) -> None:
        self.ngrams = ngrams
        for layer, coding in zip(ngrams.config.layer_ids, ngrams.codings, strict=True):
            self.layers[layer].engram.coding = coding

    def make_layer(self, number: int) -> Block:
        config = self.config
        tables = config.engram.layer_ids if config.engram else ()
        table = tables.index(number) if number in tables else None
        block = LaggedBlock(config.of_layer(number), config.plan(number), table)
        block.before_engram = any(plan.engram for plan in config.plans[number + 1 : number + 2])
        return block

    def embed_tokens(self, step: Step) -> Streams:
        x, copies = look_up(self.embed, step.tokens, self.dtype), self.config.hc_mult
        if "embedded" in step.inputs:
            x = mx.where(step.inputs["visual"][..., None], step.inputs["embedded"], x)
        x = step.hook("embed", x)
        # No sublayer comes before the first to derive its read weights, so it reads stream 0.
        shares = (mx.arange(copies) == 0).astype(mx.float32)
        return Streams.of(mx.repeat(x[:, :, None], copies, axis=2), shares)

    def layout(self, layer: nn.Module) -> Layout:
        return SharedLayout.of(self.config, layer.plan, self.dtype, self.round_trips)

    def prefetch(self, tokens: Sequence[int] | np.ndarray) -> None:
        if self.ngrams:
            self.ngrams.prefetch(tokens)

    def host_inputs(self, tokens: mx.array, histories: Sequence[History]) -> Mapping[str, mx.array]:
        super().host_inputs(tokens, histories)
        return self._inputs.gather(self, tokens, histories)

    def cache_settings(self) -> list[str]:
        tables = [self.ngrams.digest] if self.ngrams else []
        return [*tables, "bounded"] if self.early_exit == "bounded" else tables
