"""Starts a pass on the GPU while the host is still building its later layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ..cache import LayerCache


class Overlap:
    """`work` is the copy of `cache` that the pass goes through."""

    def __init__(self, cache: list[LayerCache], work: list[LayerCache]) -> None:
        self._cache, self._work, self._traced = cache, work, False

    def launch(self, layers: range, *others: Any) -> None:
        """`mx.async_eval` the cache of those layers, and `others`."""
        self.hand_over(layers)
        self._evaluate(mx.async_eval, [self._work[index].arrays for index in layers], others)

    def hand_over(self, layers: range) -> None:
        """Call this just before a launch: MLX appends in place only to a buffer held once."""
        for index in layers:
            self._cache[index].take_buffers(self._work[index])

    def launch_and_throttle(self, index: int) -> None:
        """Launch that layer, and wait for the one before, so that at most two are in flight.

        Scratch memory is freed only when the GPU is done with it, and MLX would run about five
        layers ahead. What only the logits need stays lazy.
        """
        self.launch(range(index, index + 1))
        if index:
            self._evaluate(mx.eval, self._work[index - 1].arrays)

    def _evaluate(self, evaluate: Callable[..., None], *trees: Any) -> None:
        try:
            if not self._traced:
                evaluate(*trees)
        except ValueError as error:
            # Inside the caller's own mx.compile or mx.grad, nothing can be evaluated.
            self._traced = "transformation" in str(error)
            if not self._traced:
                raise
