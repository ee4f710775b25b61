"""DeepSeek V4 Flash and Pro."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...backend import Backend
from ...cache import Cache, LayerCache, Layout, Step
from ...cache.history import History
from ...config import Config
from ...layers.block import Block
from ...layers.hyper import HyperConnection
from ...layers.linear import Norm, look_up, project
from ...ops.hyper_mix import Streams
from ...runner.runner import Driver
from ..drafter import Drafter
from ..v41.ngrams import NGrams
from .mtp import MTP

# MLX's types cannot be copied, and a model holds some. A name tells `copy` to share them.
copyreg.pickle(mx.Dtype, lambda dtype: str(dtype).removeprefix("mlx.core."))


class Model(nn.Module):
    """A DeepSeek V4 language model. `dsv4_mlx.load` builds one from a checkpoint."""

    load_drafter: Callable[[Model], Drafter] | None = None
    """Reads a drafter that the checkpoint has, and that was left out to save memory."""
    ngrams: NGrams | None = None
    """V4.1's Engram tables, which are no parameters."""
    early_exit = "exact"
    """How V4.1 reads a prompt: one of `split.EARLY_EXITS`."""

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
        self.config, self.dtype, self.round_trips = config, dtype, round_trips
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [self.make_layer(number) for number in range(config.num_hidden_layers)]
        self.hc_head = HyperConnection(config, head=True)
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.mtp = [MTP(config, config.plan(config.num_hidden_layers))] if mtp else []
        self.taps: tuple[int, ...] = ()
        self.backend = backend or Backend()
        self._driver = Driver()

    def make_layer(self, number: int) -> Block:
        return Block(self.config, self.config.plan(number))

    def make_cache(self) -> list[LayerCache]:
        """An empty cache, one entry per layer."""
        return Cache(LayerCache(self.layout(layer)) for layer in self.layers)

    def _repr_html_(self) -> str:
        from ...explore.display import model_html

        return model_html(self)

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

    def catch_up(self, cache: list[LayerCache]) -> mx.array | None:
        """Do now what the next call would do first: finish a long trim, or V4.1's early exit.

        After an early exit of one sequence it gives, for the latest tokens, what `read` gives a
        drafter: at most a window of them and 16 more.
        """
        return self._driver.catch_up(self, cache)

    def expect(self, tokens: Sequence[int] | np.ndarray) -> None:
        """A hint that these tokens will be read next. V4.1 starts on their Engram rows."""

    def inputs(self, tokens: mx.array, histories: Sequence[History]) -> Mapping[str, mx.array]:
        """What `forward` needs from the host beside the tokens that follow each history."""
        return {}

    def forward(self, step: Step, cache: list[LayerCache]) -> tuple[mx.array, mx.array]:
        """The logits of one chunk, and what a drafter goes on from.

        That is the final streams, followed by the mean of the streams after each layer in `taps`.
        """
        streams, means = self.run_layers(range(len(cache)), self.embedded(step), step, cache)
        return self.outputs(streams, means, step)

    def embedded(self, step: Step) -> Streams:
        x = look_up(self.embed, step.tokens, self.dtype)
        return Streams.of(mx.repeat(x[:, :, None], self.config.hc_mult, axis=2))

    def run_layers(
        self, numbers: range, streams: Streams, step: Step, cache: list[LayerCache]
    ) -> tuple[Streams, list[mx.array]]:
        means = []
        for number in numbers:
            streams = self.layers[number](streams, step, cache[number])
            step.built(number)
            if number in self.taps:
                means.append(streams.mean())
        return streams, means

    def outputs(
        self, streams: Streams, means: list[mx.array], step: Step, skip: int = 0
    ) -> tuple[mx.array, mx.array]:
        """The results of `forward`, for all but the first `skip` tokens."""
        values, x = self.hc_head(streams, self.norm, step.backend)
        features = mx.concatenate([values, *means], axis=2) if means else values
        if skip:
            x, features = x[:, skip:], features[:, skip:]
        return project(step.backend, x, precise=[self.head])[0], features
