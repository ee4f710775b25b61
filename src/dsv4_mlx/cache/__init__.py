"""The layer-wise cache. Modules hold weights; the cache holds the sequence."""

from .layer import LayerCache
from .layout import Layout
from .listing import Cache
from .step import Step
from .whole import fork, from_arrays, recomputed_by_trim, rewind, to_arrays, tokens_of, trim

__all__ = [
    "Cache",
    "LayerCache",
    "Layout",
    "Step",
    "fork",
    "from_arrays",
    "recomputed_by_trim",
    "rewind",
    "to_arrays",
    "tokens_of",
    "trim",
]
