"""MLX's own matmuls as an op, so that they are checked on first use and by `dsv4 doctor`.

    kind      x                          matrix                     ids
    matrix    [..., columns]             [rows, columns]
    groups    [groups, tokens, columns]  [groups, rows, columns]
    experts   [pairs, columns]           [experts, rows, columns]   [pairs]
    sorted    the same, with ids that ascend

The result has the type of x, and `rows` in place of its columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from .products import exact_product, native_gather, native_product

Kind = Literal["matrix", "groups", "experts", "sorted"]


@dataclass(frozen=True)
class MlxMatMul(Op):
    format: WeightFormat
    dtype: mx.Dtype
    columns: int
    kind: Kind = "matrix"

    def reference(self, x: mx.array, matrix: Matrix, ids: mx.array | None) -> mx.array:
        if self.kind == "groups":
            parts = [exact_product(x[group], matrix.select(group)) for group in range(len(x))]
            return mx.stack(parts).astype(self.dtype)
        return exact_product(x, matrix, ids).astype(self.dtype)

    def kernel(
        self, target: Target | None, x: mx.array, matrix: Matrix, ids: mx.array | None
    ) -> mx.array:
        if ids is None:
            return native_product(x, matrix)
        return native_gather(x, matrix, ids, ordered=self.kind == "sorted")

    def example(self, size: Size) -> tuple[Any, ...]:
        # MLX picks its kernel by these sizes: whole tiles of rows, as in the real matrices, and
        # several tokens for each sorted expert.
        draw, rows, count = Draw(), -(-size.rows // 128) * 128, size.batch * size.tokens + 50
        stack = {"matrix": (), "groups": (2,)}.get(self.kind, (4,))
        matrix = random_matrix(self.format, draw, *stack, rows, self.columns)
        if self.kind in ("matrix", "groups"):
            return draw.normal(*stack, count, self.columns, dtype=self.dtype), matrix, None
        ids = draw.integers(0, 4, count)
        x = draw.normal(count, self.columns, dtype=self.dtype)
        return x, matrix, mx.sort(ids) if self.kind == "sorted" else ids
