"""Seeded random arrays, which leave MLX's global random state alone."""

from __future__ import annotations

import mlx.core as mx

from .rows import RowFormat


class Draw:
    def __init__(self, seed: int = 0) -> None:
        self._count = seed << 20

    def key(self) -> mx.array:
        self._count += 1
        return mx.random.key(self._count)

    def normal(self, *shape: int, dtype: mx.Dtype = mx.float32, std: float = 1.0) -> mx.array:
        return mx.random.normal(shape, scale=std, key=self.key()).astype(dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: mx.Dtype = mx.int32) -> mx.array:
        return mx.random.randint(low, high, shape, key=self.key()).astype(dtype)

    def words(self, *shape: int) -> mx.array:
        """uint32 with every bit random."""
        halves = self.integers(0, 1 << 16, *shape[:-1], 2 * shape[-1], dtype=mx.uint16)
        return halves.view(mx.uint32)

    def gains(self, width: int) -> mx.array:
        """The weight of an RMSNorm."""
        return 1 + self.normal(width, std=0.2)

    def rows(self, rows: RowFormat, *shape: int) -> mx.array:
        return rows.pack(self.normal(*shape, rows.width))

    def choices(self, count: int, among: int, *shape: int) -> mx.array:
        """`count` different numbers below `among`, for each entry of `shape`."""
        return mx.argsort(self.normal(*shape, among), axis=-1)[..., :count].astype(mx.int32)
