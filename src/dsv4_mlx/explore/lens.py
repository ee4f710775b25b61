"""The logit lens: what the model would predict if it stopped after each layer."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import mlx.core as mx

from ..errors import Error
from ..layers.linear import project
from ..models import Model
from ..ops.hyper_mix import Streams
from ..runner.gradients import in_transformation
from .attach import layers_of
from .catalog import name_of
from .lookup import index_in, layers_with
from .trace import Trace


def logit_lens(
    trace: Trace, model: Model, tokens: int | slice | Sequence[int] = slice(None)
) -> mx.array:
    """`[layers, batch, tokens, vocabulary]`: the head's logits for each recorded layer's streams.

    The trace needs `streams`, and for V4.1 also `ffn.read`. `tokens` indexes the trace's tokens; an
    integer drops that axis. Choose a few for a real model, where each takes 0.5 MB a layer.
    """
    layers = lens_layers(trace, model)
    count = trace._length
    given: Any = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(given, slice):
        chosen = list(range(count)[given])
    else:
        chosen = [index_in(count, n, "token") for n in (given if _is_list(given) else [given])]
    if not chosen:
        raise Error(f"{tokens!r} chooses none of the trace's {count} tokens. Choose at least one.")
    backend = model.backend.without_kernels() if in_transformation() else model.backend
    model.materialize()

    def logits_after(layer: int) -> mx.array:
        values = trace[name_of(layer, "streams")][:, chosen].astype(model.dtype)
        lagged = trace.config.plan(layer).lagged
        shares = trace[name_of(layer, "ffn.read")][:, chosen] if lagged else None
        x = model.hc_head(Streams.of(values, shares), model.norm, backend)[1]
        return project(backend, x, precise=[model.head])[0]

    logits = mx.stack([logits_after(layer) for layer in layers])
    return logits[:, :, 0] if isinstance(given, Integral) else logits


def lens_layers(trace: Trace, model: Model) -> list[int]:
    """The layers for which the trace has what the lens needs."""
    layers_with(trace, "streams")
    layers_of(model)
    if (model.config.plans, model.config.hidden_size, model.config.vocab_size) != (
        trace.config.plans,
        trace.config.hidden_size,
        trace.config.vocab_size,
    ):
        raise Error("The trace is of another model. Pass the one that was recorded.")
    lagged = trace.config.plan(0).lagged
    return layers_with(trace, "streams", *["ffn.read"] * lagged)


def _is_list(given: Any) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str)
