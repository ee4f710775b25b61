"""Starts a pass on the GPU while the host is still building its later layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..cache import LayerCache


class Flow:
    """`work` is the copy of `cache` that the pass goes through."""

    def __init__(self, cache: list[LayerCache], work: list[LayerCache]) -> None:
        self._cache, self._work, self._traced = cache, work, False

    def start(self, numbers: range, *others: Any) -> None:
        """Start on the cache of those layers, and on `others`."""
        for number in numbers:
            # MLX appends in place only to a buffer that nothing else holds.
            self._cache[number].take_buffers(self._work[number])
        self._evaluate(mx.async_eval, [self._work[number].arrays for number in numbers], others)

    def pace(self, number: int) -> None:
        """Start on that layer's cache, and wait for the one before.

        Scratch is freed only when the GPU is done with it, and MLX would run about five layers
        ahead. What only the logits need stays lazy.
        """
        self.start(range(number, number + 1))
        if number:
            self._evaluate(mx.eval, self._work[number - 1].arrays)

    def _evaluate(self, evaluate: Callable[..., None], *trees: Any) -> None:
        try:
            if not self._traced:
                evaluate(*trees)
        except ValueError as error:
            # Inside the caller's own mx.compile or mx.grad, nothing can be started.
            self._traced = "transformation" in str(error)
            if not self._traced:
                raise
