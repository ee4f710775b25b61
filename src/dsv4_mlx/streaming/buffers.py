"""MLX arrays that reader threads fill in place.

MLX knows nothing of these writes. A graph reads whatever the buffer holds when it runs, so the
caller must order writes and launches itself, and must never assign to such an array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import numpy as np

from .files import File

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
        """Any thread may call this and the methods below. Each has finished when it returns."""
        fill(self._bytes[start : start + count])

    def copy(self, start: int, count: int, source: Any, offset: int) -> None:
        """Copy from `offset` in a buffer of the same kind."""
        self._bytes[start : start + count] = source._bytes[offset : offset + count]

    def put(self, start: int, values: np.ndarray) -> None:
        data = values.reshape(-1).view(np.uint8)
        self.write(start, len(data), lambda into: np.copyto(into, data))

    def read(self, start: int, count: int, file: File, offset: int) -> None:
        file.read_into(self._bytes[start : start + count], offset)
