"""Finds kernel sources, launches them on Metal or CUDA, and checks them on first use."""

from .dispatch import BACKENDS, Backend, open_backend
from .op import Op, Size
from .targets import Target

__all__ = ["BACKENDS", "Backend", "Op", "Size", "Target", "open_backend"]
