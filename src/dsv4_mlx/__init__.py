"""DeepSeek V4 as MLX modules, with Metal kernels for its compressed attention."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error

if TYPE_CHECKING:
    from . import explore, plot
    from .compat.registration import register
    from .engine.session import Session
    from .explore import edit, record, steer
    from .loading import load, load_model

# MLX on CUDA raises once a process has made 800 different graphs, as any long-lived one does here.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

__all__ = [
    "Error",
    "Session",
    "edit",
    "explore",
    "load",
    "load_model",
    "plot",
    "record",
    "register",
    "steer",
]

# Imported on first use, since mlx-lm brings in transformers, which takes seconds.
_HOMES = {
    "Session": ".engine.session",
    "edit": ".explore",
    "load": ".loading",
    "load_model": ".loading",
    "record": ".explore",
    "register": ".compat.registration",
    "steer": ".explore",
}
_PACKAGES = ("explore", "plot")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
