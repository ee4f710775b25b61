"""The layer-wise cache. Modules hold weights; the cache holds the sequence."""

from .layer import LayerCache
from .layout import Layout
from .step import Step

__all__ = ["LayerCache", "Layout", "Step"]
