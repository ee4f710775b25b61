"""DeepSeek V4 as MLX modules, with Metal kernels for its compressed attention."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error

if TYPE_CHECKING:
    from .runtime.loading import load, load_model
    from .runtime.registration import register
    from .runtime.session import Session

__all__ = ["Error", "Session", "load", "load_model", "register"]

# Imported on first use, since mlx-lm brings in transformers, which takes seconds.
_HOMES = {
    "Session": ".runtime.session",
    "load": ".runtime.loading",
    "load_model": ".runtime.loading",
    "register": ".runtime.registration",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
