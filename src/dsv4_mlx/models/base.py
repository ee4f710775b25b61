"""What every model offers its callers. A variant adds its modules and its `forward`."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..backend import Backend
from ..cache import Cache, LayerCache, Layout
from ..cache.history import History
from ..config import Config
from ..errors import Error
from ..hooks import Attached, Hooks
from ..runner.runner import DECODE_TOKENS, Runner
from ..runner.token_ids import as_token_ids, in_vocabulary

EARLY_EXITS = ("exact", "bounded", "off")
"""`bounded` replays one window only, as DeepSeek's report does, and is an approximation."""

# MLX's types cannot be copied, and a model holds some. A name tells `copy` to share them.
copyreg.pickle(mx.Dtype, lambda dtype: str(dtype).removeprefix("mlx.core."))


class Model(nn.Module):
    """A DeepSeek V4 language model. `dsv4_mlx.load` builds one from a checkpoint."""

    early_exit = "exact"
    """For a model that can skip layers for most of a prompt: one of `EARLY_EXITS`."""
    first_layer = 0
    """The number of `layers[0]`. Only a later stage of a pipeline starts above 0."""
    load_drafter: Callable[[Model], Any] | None = None
    """Reads a drafter that the checkpoint has, and that was left out to save memory."""
    pending: Callable[[], None] | None = None
    """What `lazy=True` put off until the first call."""
    streaming: Any = None
    """A `streaming.model.Streaming`, if the routed experts are read from disk as needed."""

    def __init__(
        self,
        config: Config,
        *,
        dtype: mx.Dtype = mx.float32,
        backend: Backend | None = None,
        round_trips: bool = True,
    ) -> None:
        super().__init__()
        self.config, self.dtype, self.round_trips = config, dtype, round_trips
        self.backend, self.attached, self.runner = backend or Backend(), Attached(), Runner()

    @property
    def hooks(self) -> Hooks:
        """Any that were assigned, and those of the `with` blocks that are open now."""
        return self.attached.snapshot()

    @hooks.setter
    def hooks(self, hooks: Hooks) -> None:
        self.attached.permanent = hooks

    def __call__(self, tokens: mx.array, cache: list[LayerCache] | None = None) -> mx.array:
        """Token ids `[batch, tokens]` -> float32 logits `[batch, tokens, vocabulary]`.

        With a cache, the tokens follow those that it has read, and it reads these too.

        An id outside the vocabulary raises. A decode step does not wait for ids that are still
        lazy, so there such an id gives logits of NaN instead.
        """
        return self.read(tokens, cache)[0]

    def read(
        self,
        tokens: mx.array,
        cache: list[LayerCache] | None = None,
        *,
        hidden_layers: tuple[int, ...] = (),
    ) -> tuple[mx.array, mx.array]:
        """The logits, and the final residual streams `[batch, tokens, streams, hidden]`.

        For a drafter, the mean of the streams after each of `hidden_layers` is appended to those.
        """
        self.materialize()
        tokens = as_token_ids(tokens)
        decoding = tokens.shape[1] <= DECODE_TOKENS and _has_read(cache)
        tokens, known = in_vocabulary(tokens, self.config.vocab_size, wait=not decoding)
        logits, hidden = self.runner.read(self, tokens, cache, hidden_layers)
        return logits if known is None else mx.where(known[..., None], logits, mx.nan), hidden

    def catch_up(
        self, cache: list[LayerCache], *, hidden_layers: tuple[int, ...] = ()
    ) -> mx.array | None:
        """Do now what the next call would do first: recompute after a trim, or an early exit.

        After an early exit of one sequence it gives the hidden states of the latest tokens, as
        `read` does: at most a window of them and 16 more.
        """
        self.materialize()
        return self.runner.catch_up(self, cache, hidden_layers)

    def make_cache(self) -> list[LayerCache]:
        """An empty cache, one entry per layer."""
        return Cache(LayerCache(self.layout(layer)) for layer in self.layers)

    def materialize(self) -> None:
        """Read and check the weights of a model that was loaded lazily."""
        if self.pending is not None:
            try:
                self.pending()
            except RuntimeError as error:
                if "no Stream" not in str(error):
                    raise
                raise Error(
                    "This model was loaded with lazy=True on another thread, and MLX can read its "
                    "weights only there. Call it once on that thread, or load it on this one."
                ) from error
            self.pending = None

    def save_weights(self, file: str) -> None:
        self.materialize()
        if self.streaming:
            raise Error(
                "This model streams its routed experts from disk, so saving its weights would "
                "leave them out. Write a checkpoint with `dsv4 convert`."
            )
        super().save_weights(file)

    def _repr_html_(self) -> str:
        from ..explore.display import model_html

        return model_html(self)

    # A variant may override the rest.

    def layout(self, layer: nn.Module) -> Layout:
        """What that layer caches."""
        return Layout.of(self.config, layer.plan, self.dtype, self.round_trips)

    def prefetch(self, tokens: Sequence[int] | np.ndarray) -> None:
        """A hint that these tokens will be read next, for whatever must come from disk."""

    def host_inputs(self, tokens: mx.array, histories: Sequence[History]) -> Mapping[str, mx.array]:
        """`Step.inputs`: what only the host can make for the tokens that follow each history."""
        if any(history.images for history in histories) and "vision" not in self:
            raise Error("This model has no vision tower, so it cannot read images. V4.1 has one.")
        return {}

    def cache_settings(self) -> list[str]:
        """All that decides what its cache holds, other than the config, dtype and weights."""
        return []


def _has_read(cache: Any) -> bool:
    return isinstance(cache, Sequence) and bool(cache and getattr(cache[0], "offset", 0))
