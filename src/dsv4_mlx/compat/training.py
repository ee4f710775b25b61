"""Runs mlx-lm's trainer without `mx.compile`, for the models that cannot use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.tuner import trainer

from ..models import Model
from ..models.registry import variant_for
from .wrapping import wrap


def install() -> None:
    wrap(trainer.train, _train)


def _train(stock: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    # A model that reads its files needs the token ids on the host, where a compiled step has none.
    # On the CPU, building the fused kernels of a training step takes minutes.
    on_cpu = mx.default_device().type == mx.cpu
    eager = isinstance(model, Model) and (on_cpu or variant_for(model.config).reads_files)
    if not eager or not _compiling():
        return stock(model, *args, **options)
    mx.disable_compile()
    try:
        return stock(model, *args, **options)
    finally:
        mx.enable_compile()


def _compiling() -> bool:
    """Whether `mx.compile` is on. MLX has no way to ask, but a compiled function runs only once."""
    runs: list[mx.array] = []

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        runs.append(x)
        return x

    probe(probe(mx.array(0)))
    return len(runs) == 1
