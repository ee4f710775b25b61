"""The list that holds a cache's entries."""

from __future__ import annotations

from .layer import LayerCache


class Cache(list[LayerCache]):
    """One entry per layer. All that it adds to a list is a notebook display."""

    def _repr_html_(self) -> str:
        from ..explore.display import cache_html

        return cache_html(self)
