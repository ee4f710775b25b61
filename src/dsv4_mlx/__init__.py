"""DeepSeek V4 as MLX modules, with Metal kernels for its compressed attention."""

from .errors import Error

__all__ = ["Error"]
