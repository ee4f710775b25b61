"""DeepSeek V4.1 Flash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...cache import LayerCache, Step
from ...cache.history import History
from ...cache.layout import Layout, SharedLayout
from ...config.v41 import Config41
from ...layers.block import Block
from ...layers.hyper import Collapse
from ...layers.linear import look_up
from ...ops.hyper_mix import Streams
from ..v4.model import Model
from .block import LaggedBlock
from .early_exit import SplitDriver
from .inputs import HostInputs
from .vision import Aligner, Vision

_SHED_EVERY = 3
"""Decoder layers between one shortening of the tail and the next, which costs the host a little."""


class Model41(Model):
    """An encoder, and a decoder whose layers all read the rows that its first one makes."""

    config: Config41

    def __init__(self, config: Config41, **options: Any) -> None:
        options["mtp"] = False
        super().__init__(config, **options)
        self.hc_head = Collapse(config)
        if config.vision:
            self.vision, self.aligner = Vision(config), Aligner(config)
            for name in ("image_start", "image_newline", "image_end"):
                self[name] = mx.zeros((config.hidden_size,))
        self.split = config.kv_source_layer_ids[-1]
        self._driver, self._inputs = SplitDriver(), HostInputs()

    def make_layer(self, number: int) -> Block:
        config = self.config
        tables = config.engram.layer_ids if config.engram else ()
        table = tables.index(number) if number in tables else None
        return LaggedBlock(config, config.plan(number), table)

    def layout(self, layer: Block) -> Layout:
        return SharedLayout.of(self.config, layer.plan, self.dtype, self.round_trips)

    def expect(self, tokens: Sequence[int] | np.ndarray) -> None:
        if self.ngrams:
            self.ngrams.prefetch(tokens)

    def inputs(self, tokens: mx.array, histories: Sequence[History]) -> Mapping[str, mx.array]:
        return self._inputs.gather(self, tokens, histories)

    def embedded(self, step: Step) -> Streams:
        x, copies = look_up(self.embed, step.tokens, self.dtype), self.config.hc_mult
        if "visual" in step.inputs:
            x = mx.where(step.inputs["visual"][..., None], step.inputs["embedded"], x)
        shares = (mx.arange(copies) == 0).astype(mx.float32)
        return Streams.of(mx.repeat(x[:, :, None], copies, axis=2), shares)

    def encode(self, step: Step, cache: list[LayerCache]) -> list[mx.array]:
        """`forward` as far as the last rows that a layer makes: arrays `[batch, tokens, ...]`."""
        streams, means = self.run_layers(range(self.split), self.embedded(step), step, cache)
        begun = self.layers[self.split].begin(streams, step, cache[self.split])
        step.built(self.split)
        return [*begun, *means]

    def decode(
        self, encoded: list[mx.array], step: Step, cache: list[LayerCache], skip: int = 0
    ) -> tuple[mx.array, mx.array]:
        """The rest of `forward`, with results for all but the first `skip` tokens."""
        values, x, mix, *means = encoded
        streams = self.layers[self.split].finish(values, x, mix, step, cache[self.split])
        means += [streams.mean()] if self.split in self.taps else []
        for first in range(self.split + 1, len(cache), _SHED_EVERY):
            # Each layer looks one window back, so the higher ones need ever fewer tokens.
            reach = (len(cache) - first) * (self.config.sliding_window - 1)
            if (spare := skip - reach) > 0:
                streams = Streams(*(part[:, spare:] for part in streams))
                step, means, skip = step.after(spare), [mean[:, spare:] for mean in means], reach
            numbers = range(first, min(first + _SHED_EVERY, len(cache)))
            streams, later = self.run_layers(numbers, streams, step, cache)
            means += later
        return self.outputs(streams, means, step, skip)
