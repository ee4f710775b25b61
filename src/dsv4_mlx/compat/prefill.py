"""Has mlx-lm's generation loop hand a streamed model its prompt whole, not 2,048 tokens at a time.

Each such call reads every expert that is not in memory, and bounds its own scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..models import Model
from .wrapping import wrap

_STOCK_STEP = 2048
"""mlx-lm's default, which its commands pass on as if the user had chosen it."""


def install() -> None:
    # `mlx_lm.generate`, as an attribute, is the function of that name.
    wrap(import_module("mlx_lm.generate").generate_step, _generate_step)


def _generate_step(
    stock: Callable[..., Any], prompt: Any, model: Any, *args: Any, **options: Any
) -> Any:
    if isinstance(model, Model) and options.get("prefill_step_size", _STOCK_STEP) == _STOCK_STEP:
        model.materialize()
        if model.streaming:
            options["prefill_step_size"] = model.streaming.prefill_tokens
    return stock(prompt, model, *args, **options)
