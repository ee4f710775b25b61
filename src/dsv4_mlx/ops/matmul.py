"""Many tokens times a matrix, or times a stack of experts, on matrix tiles.

    x       [n, columns]
    matrix  [rows, columns], or [experts, rows, columns]
    ids     for a stack, int32 [n] in ascending order: the expert that each row of x meets
    ->      [n, rows]

Weights are rounded to the type of x; sums are float32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import SIMD
from .examples import Draw
from .matrix import Matrix, WeightFormat, random_matrix
from .matvec import bind_codebooks, ragged_columns
from .products import exact_product

_SIMDS = 8
_ROWS_PER_SIMD = 32


@dataclass(frozen=True)
class MatMul(Op):
    format: WeightFormat
    result: mx.Dtype
    dtype: mx.Dtype
    columns: int
    stacked: bool

    def reference(self, x: mx.array, matrix: Matrix, ids: mx.array | None) -> mx.array:
        return exact_product(x, matrix, ids).astype(self.result)

    def kernel(self, target: Target, x: mx.array, matrix: Matrix, ids: mx.array | None) -> mx.array:
        tokens = target.tiles.matmul_tokens if x.dtype.size == 2 else 16
        inputs, (book,), table = bind_codebooks(self.format)
        planes, expression = matrix.bind("m")
        inputs |= planes | {"x": x}
        count = -(-x.shape[0] // tokens)
        if ids is not None:
            inputs["tiles"] = _tiles(ids, matrix.planes[0].shape[0], tokens)
            count = inputs["tiles"].shape[0]
        return target.launch(
            "matmul",
            inputs,
            {"out": ((x.shape[0], matrix.rows), self.result)},
            groups=(-(-matrix.rows // (_SIMDS * _ROWS_PER_SIMD)), count, 1),
            simds=_SIMDS,
            template={"T": x.dtype, "COLUMNS": self.columns, "TOKENS": tokens, "TABLE": table},
            defines={
                "FORMAT": self.format.kernel_type,
                "PLANES": expression,
                "CODEBOOK": book,
                "ROWS": f"mw_shape[{int(self.stacked)}]",
                "TILE(n, field, plain)": "tiles[3 * (n) + field]" if self.stacked else "(plain)",
            },
        )[0]

    def unsupported(self) -> str | None:
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, count = Draw(), size.batch * size.tokens + 50
        x = draw.normal(count, self.columns, dtype=self.dtype)
        if not self.stacked:
            return x, random_matrix(self.format, draw, size.rows, self.columns), None
        # Expert 1 has no tokens, and the last has most of them.
        ids = mx.sort(mx.minimum(draw.integers(0, 20, count), 3))
        stack = random_matrix(self.format, draw, 4, size.rows, self.columns)
        return x, stack, mx.where(ids == 1, 0, ids)


def _tiles(ids: mx.array, experts: int, size: int) -> mx.array:
    """int32 `[n, 3]`: each tile's expert, and the rows of x at which it starts and stops.

    There is room for the worst case, so the host need not wait for the counts. Spare tiles are
    empty.
    """
    edges = mx.searchsorted(ids, mx.arange(experts + 1, dtype=ids.dtype)).astype(mx.int32)
    counts = (edges[1:] - edges[:-1] + size - 1) // size
    ends = mx.cumsum(counts)
    tile = mx.arange(ids.size // size + min(experts, ids.size) + 3, dtype=mx.int32)
    expert = mx.minimum(mx.searchsorted(ends, tile, side="right"), experts - 1).astype(mx.int32)
    start = edges[expert] + (tile - (ends - counts)[expert]) * size
    return mx.stack([expert, start, mx.minimum(start + size, edges[expert + 1])], axis=1)


@dataclass(frozen=True)
class Dequantize(Op):
    """A matrix `[..., rows, columns]` as plain numbers, for MLX's dense matmul or a lookup."""

    format: WeightFormat
    dtype: mx.Dtype
    columns: int

    def reference(self, matrix: Matrix) -> mx.array:
        return matrix.dequantize().astype(self.dtype)

    def kernel(self, target: Target, matrix: Matrix) -> mx.array:
        *leading, _ = matrix.planes[0].shape
        inputs, (book,), table = bind_codebooks(self.format)
        flat = Matrix(self.format, tuple(plane.flatten(0, -2) for plane in matrix.planes))
        planes, expression = flat.bind("m")
        spans = flat.rows * self.columns // 32
        return target.launch(
            "dequantize",
            inputs | planes,
            {"x": ((*leading, self.columns), self.dtype)},
            groups=(-(-spans // (_SIMDS * SIMD)), 1, 1),
            simds=_SIMDS,
            template={"T": self.dtype, "COLUMNS": self.columns, "TABLE": table},
            defines={"FORMAT": self.format.kernel_type, "PLANES": expression, "CODEBOOK": book},
        )[0]

    def unsupported(self) -> str | None:
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        return (random_matrix(self.format, Draw(), size.rows, self.columns),)
