"""The layer-wise cache. Modules hold weights; the cache holds the sequence."""

from .arrays import from_arrays, to_arrays
from .images import Image
from .layer import LayerCache
from .layout import Layout
from .listing import Cache
from .sequence import (
    attach_image,
    fork,
    images_of,
    recomputed_by_trim,
    rewind,
    tokens_of,
    trim,
)
from .step import Step

__all__ = [
    "Cache",
    "Image",
    "LayerCache",
    "Layout",
    "Step",
    "attach_image",
    "fork",
    "from_arrays",
    "images_of",
    "recomputed_by_trim",
    "rewind",
    "to_arrays",
    "tokens_of",
    "trim",
]
