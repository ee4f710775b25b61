"""Wraps one of mlx-lm's functions, wherever in mlx-lm it has been imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any


def wrap(stock: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """`wrapper` is called with `stock`, then the arguments. Wrapping again does nothing."""
    if getattr(stock, "func", None) is not wrapper:
        replace(stock, functools.update_wrapper(functools.partial(wrapper, stock), stock))


def replace(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "mlx_lm" and vars(module).get(old.__name__) is old:
            setattr(module, old.__name__, new)
