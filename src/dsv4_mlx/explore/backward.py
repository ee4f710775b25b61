"""`gradients`: the gradient of a scalar at named hook points, from one backward pass."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

import mlx.core as mx

from ..cache import Step
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from ..runner.gradients import in_transformation
from .attach import Block
from .catalog import differentiable_names, name_of
from .prompts import TokenIds, as_batch

Metric: TypeAlias = Callable[[mx.array], mx.array]
"""From logits `[batch, tokens, vocabulary]` to one number."""


def gradients(
    model: Model, tokens: TokenIds, metric: Metric, *patterns: str
) -> dict[str, mx.array]:
    """The gradient of `metric(model(tokens))` at each name, in float32 and in the value's shape.

        grads = gradients(model, tokens, lambda logits: logits[0, -1, 7], "layers.*.attn.heads")

    Inside `edit` or `steer` it is taken at the edited values. The picks of the indexer and of the
    router are held fixed.
    """
    if not patterns:
        raise Error('Say where to take the gradient, as in gradients(..., "layers.*.streams").')
    if in_transformation():
        raise Error(
            "`gradients` cannot run inside mx.grad, mx.compile or mx.vmap. For a higher "
            "derivative, nest mx.grad around a block of dsv4_mlx.edit that adds a variable."
        )
    tap = _GradientTap(differentiable_names(model, *patterns))

    def forward(anchor: mx.array) -> mx.array:
        tap.anchor = anchor
        with Block(model, lambda: tap, None):
            return score(metric, model(as_batch(tokens)))

    mx.grad(forward)(mx.array(0.0))
    mx.eval(tap.found)
    return tap.found


def score(metric: Metric, logits: mx.array) -> mx.array:
    """`metric(logits)` as a float32 scalar, or an `Error`."""
    result = metric(logits) if callable(metric) else metric
    if not callable(metric) or not isinstance(result, mx.array) or result.size != 1:
        found = f"shape {list(result.shape)}" if isinstance(result, mx.array) else f"{result!r:.60}"
        raise Error(
            f"The metric must be a function from the logits to an mx.array of one number, but it "
            f"gave {found}. Try: lambda logits: logits[0, -1, token_id]."
        )
    return result.reshape(()).astype(mx.float32)


class _GradientTap(Hook):
    """Passes each value on unchanged, and keeps the gradient that flows back through it."""

    pure = False
    anchor: mx.array
    """The variable that is differentiated. Each tap takes it, so the backward pass visits all."""

    def __init__(self, names: list[str]) -> None:
        self.salt = uuid.uuid4().hex
        self.found = dict.fromkeys(names, mx.array(0.0))

    def wants(self, layer: int, kind: str) -> bool:
        return name_of(layer, kind) in self.found

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        name = name_of(step.layer, kind)
        self.found[name] = mx.zeros(value.shape)  # It stays so if the metric does not depend on it.

        def keep(primals: Any, cotangent: mx.array, _: Any) -> tuple[mx.array, mx.array]:
            self.found[name] = cotangent.astype(mx.float32)
            return cotangent, mx.zeros_like(primals[1])

        tap: Any = mx.custom_function(lambda x, anchor: x)
        tap.vjp(keep)
        tapped: mx.array = tap(value, self.anchor)
        return tapped
