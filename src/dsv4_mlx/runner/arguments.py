"""Refuses caches that a model cannot run on, with the reason."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cache import Layout
from ..cache.history import History
from ..cache.sequence import histories_of
from ..errors import Error
from .protocol import Runnable


class CacheCheck:
    """Runs before every call, so it keeps the model's layouts from one to the next."""

    def __init__(self) -> None:
        self._key: Any = None
        self._layouts: list[Layout] = []

    def __call__(self, model: Runnable, cache: Any, batch: int | None) -> None:
        key = ([layer.plan for layer in model.layers], model.dtype, model.round_trips)
        if key != self._key:
            self._key, self._layouts = key, [model.layout(layer) for layer in model.layers]
        entries = cache if isinstance(cache, Sequence) else ()
        if [getattr(entry, "layout", None) for entry in entries] != self._layouts:
            raise Error(
                "This cache was not made for this model, or for its dtype and round_trips. "
                "Start from model.make_cache()."
            )
        if cache[0].layout is not self._layouts[0]:
            # With the very same objects, the comparison above is instant in every later call.
            for entry, layout in zip(cache, self._layouts, strict=True):
                entry.layout = layout
        for held in (histories_of(cache), cache[0].unpadded):
            if held and batch and len(held) != batch:
                raise Error(
                    f"The cache holds {len(held)} sequences, but the call has {batch}. "
                    "Keep the batch size, or start from model.make_cache()."
                )


def tokens_to_reread(model: Runnable, history: History, start: int, salt: str) -> np.ndarray:
    """The ids from `start` on, if reading them again now would give what it gave then."""
    if history.read_under(start) - {salt}:
        raise Error(
            f"This cache was trimmed, so tokens {start} to {history.length} must be read again, "
            "but they were read under other steering or edits than are in force now. Call "
            f"dsv4_mlx.cache.rewind(cache, {history.length}) and feed them as you want them read."
        )
    tokens = history.tokens.read()[start:]
    if tokens.max(initial=0) >= model.config.vocab_size:
        raise Error(
            f"This cache holds token id {tokens.max()}, which the model does not have. "
            "Start from model.make_cache()."
        )
    return tokens
