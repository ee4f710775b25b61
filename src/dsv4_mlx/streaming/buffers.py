"""MLX arrays that reader threads fill in place.

MLX knows nothing of these writes. A graph reads whatever the buffer holds when it runs, so the
caller must order writes and launches itself, and must never assign to such an array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import numpy as np

Fill = Callable[[np.ndarray], Any]
"""Writes every byte of the uint8 array that it is given."""


class Buffer:
    """Unified memory, on a Mac or the CPU: the host writes to the very bytes that kernels read."""

    def __init__(self, array: mx.array) -> None:
        """`array` must own its memory, as the result of `mx.zeros` does."""
        mx.eval(array)
        self.array = array
        # NumPy has no bfloat16, and `np.frombuffer` does not ask for a type.
        self._bytes = np.frombuffer(cast(Any, array), np.uint8)

    def write(self, start: int, count: int, fill: Fill) -> None:
        """Any thread may call this and `copy`. Both have finished when they return."""
        fill(self._bytes[start : start + count])

    def copy(self, start: int, count: int, source: Any, offset: int) -> None:
        """Copy from `offset` in a buffer of the same kind."""
        self._bytes[start : start + count] = source._bytes[offset : offset + count]

    def put(self, start: int, values: np.ndarray) -> None:
        data = values.reshape(-1).view(np.uint8)
        self.write(start, len(data), lambda into: np.copyto(into, data))

    @staticmethod
    def announce(array: mx.array) -> list[mx.array]:
        """What to compute so that `fetch` can read an int32 array. It may be compiled."""
        return [array]

    @staticmethod
    def fetch(announced: list[mx.array]) -> np.ndarray:
        """Wait for that array, and copy it to the host."""
        mx.eval(announced)
        return np.array(announced[0])

    @classmethod
    def on_host(cls, array: mx.array) -> np.ndarray:
        return cls.fetch(cls.announce(array.astype(mx.int32)))
