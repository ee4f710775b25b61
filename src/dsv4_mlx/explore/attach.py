"""Puts a hook on a model for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.nn as nn

from ..errors import Error
from ..hooks import Hook
from ..models import Model


def layers_of(model: Model) -> dict[int, nn.Module]:
    """By number. One rank of a pipeline holds only some."""
    if not isinstance(model, Model):
        raise Error(
            f"This needs a model from dsv4_mlx.load, not a {type(model).__name__}. "
            "Note that load returns a pair: model, tokenizer = dsv4_mlx.load(...)."
        )
    return dict(enumerate(model.layers, model.first_layer))


@contextmanager
def attached(model: Model, hook: Hook) -> Iterator[None]:
    try:
        model.hooks = model.hooks.plus(hook)
        yield
    finally:
        # Not "restore the earlier hooks": blocks inside generators can close in any order.
        model.hooks = model.hooks.minus(hook)
