"""Many tokens times a matrix, or times a stack of experts, on matrix tiles.

    x       [n, columns]
    matrix  [rows, columns], or [experts, rows, columns]
    pairs   for a stack, from `ByExpert`: k for each row of x, with the experts that it meets
    ->      [n, rows], or [n * k, rows]

Weights are rounded to the type of x; sums are float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import SIMD
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from .by_expert import ByExpert, Pairs
from .matvec import bind_codebooks, ragged_columns
from .products import exact_product

_DEQUANTIZE_SIMDS = 8
_ROWS_PER_SIMD = 32
_SMALLEST_TILE = 16


def tile_size(target: Target | None, dtype: mx.Dtype, tokens: float = math.inf) -> int:
    """For a matrix that meets so many tokens on average. A small tile takes fewer registers."""
    wide = dtype.size == 2 and tokens > _SMALLEST_TILE // 2
    return target.tuning.matmul_tokens if target and wide else _SMALLEST_TILE


def wide_tiles_from(experts: int) -> int:
    """The fewest (token, expert) pairs for which `tile_size` is the table's."""
    return experts * (_SMALLEST_TILE // 2) + 1


@dataclass(frozen=True)
class MatMul(Op):
    format: WeightFormat
    result: mx.Dtype
    dtype: mx.Dtype
    columns: int
    stacked: bool
    tile: int
    """Tokens that share one decoding of the weights: `tile_size` of the target."""

    def reference(self, x: mx.array, matrix: Matrix, pairs: Pairs | None) -> mx.array:
        if pairs is None:
            return exact_product(x, matrix).astype(self.result)
        x = mx.repeat(x, pairs.ids.size // len(x), axis=0)
        return exact_product(x, matrix, pairs.ids).astype(self.result)

    def kernel(self, target: Target, x: mx.array, matrix: Matrix, pairs: Pairs | None) -> mx.array:
        inputs, (book,), table = bind_codebooks(self.format)
        planes, expression = matrix.bind("m")
        inputs |= planes | {"x": x}
        simds = target.tuning.matmul_simds
        results, count = len(x), -(-len(x) // self.tile)
        if pairs is not None:
            inputs |= {"order": pairs.order, "tiles": pairs.tiles}
            results, count = len(pairs.order), len(pairs.tiles)
        return target.launch(
            "matmul",
            inputs,
            {"out": ((results, matrix.rows), self.result)},
            groups=(-(-matrix.rows // (simds * _ROWS_PER_SIMD)), count, 1),
            simds=simds,
            template={
                "T": x.dtype,
                "COLUMNS": self.columns,
                "TOKENS": self.tile,
                "TABLE": table,
                "PREFETCH": target.tuning.matmul_prefetch,
            },
            defines={
                "FORMAT": self.format.kernel_type,
                "PLANES": expression,
                "CODEBOOK": book,
                "ROWS": f"mw_shape[{int(self.stacked)}]",
                "TILE(n, field, plain)": "tiles[3 * (n) + field]" if self.stacked else "(plain)",
                "PAIR(place)": "order[place]" if self.stacked else "(place)",
                "REPEATS": "(order_shape[0] / x_shape[0])" if self.stacked else "1",
            },
            resident=2 if self.tile == _SMALLEST_TILE and x.dtype.size == 2 else 1,
        )[0]

    def unsupported(self) -> str | None:
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, count = Draw(), size.batch * size.tokens + 50
        x = draw.normal(count, self.columns, dtype=self.dtype)
        if not self.stacked:
            return x, random_matrix(self.format, draw, size.rows, self.columns), None
        # Expert 1 has no tokens, and the last has most of them.
        ids = mx.minimum(draw.integers(0, 20, 2 * count), 3)
        stack = random_matrix(self.format, draw, 4, size.rows, self.columns)
        return x, stack, ByExpert(self.tile).reference(mx.where(ids == 1, 0, ids), 4)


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
            groups=(-(-spans // (_DEQUANTIZE_SIMDS * SIMD)), 1, 1),
            simds=_DEQUANTIZE_SIMDS,
            template={"T": self.dtype, "COLUMNS": self.columns, "TABLE": table},
            defines={"FORMAT": self.format.kernel_type, "PLANES": expression, "CODEBOOK": book},
        )[0]

    def unsupported(self) -> str | None:
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        return (random_matrix(self.format, Draw(), size.rows, self.columns),)
