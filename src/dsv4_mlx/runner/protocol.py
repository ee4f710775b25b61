"""All that the runner knows about a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from ..backend import Backend
from ..cache import LayerCache, Layout, Step
from ..cache.history import History
from ..config import Config
from ..hooks import Hooks
from ..ops.hyper_mix import Streams


class Carry(NamedTuple):
    """What passes from one span of layers to the next. `mx.compile` takes it as it is."""

    streams: Streams
    hidden: tuple[mx.array, ...] = ()
    """Hidden states `[batch, tokens, n, width]` of `Step.hidden_layers`: the streams' mean.

    The head puts the final streams in front of them.
    """
    logits: mx.array | None = None
    """Once the head has run."""

    def output(self) -> Output:
        assert self.logits is not None
        hidden = mx.concatenate(list(self.hidden), axis=2) if self.hidden[1:] else self.hidden[0]
        return Output(self.logits, hidden)


class Output(NamedTuple):
    logits: mx.array
    """float32 `[batch, tokens, vocabulary]`."""
    hidden: mx.array
    """`[batch, tokens, n, width]`: the final streams, then any hidden states asked for."""


class Runnable(Protocol):
    config: Config
    dtype: mx.Dtype
    round_trips: bool
    training: bool
    backend: Backend
    layers: list[Any]

    @property
    def hooks(self) -> Hooks: ...

    def values(self) -> Iterable[Any]: ...

    def modules(self) -> list[Any]: ...

    def layout(self, layer: Any) -> Layout: ...

    def make_cache(self) -> list[LayerCache]: ...

    def host_inputs(
        self, tokens: mx.array, histories: Sequence[History]
    ) -> Mapping[str, mx.array]: ...

    def forward(
        self,
        step: Step,
        cache: Sequence[LayerCache],
        carry: Carry | None = None,
        layers: range | None = None,
        head: bool = True,
    ) -> Carry: ...
