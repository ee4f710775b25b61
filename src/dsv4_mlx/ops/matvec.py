"""A few tokens times several matrices that share an input, in one launch.

x         [..., columns], or [..., groups * columns] for a stack with one matrix per group
matrices  any mix of formats
norm      [columns], if x is to be RMS-normed first
->        one [..., rows] per matrix; groups are concatenated
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from .products import exact_product
from .rope import rms

MAX_TOKENS = 8
ROW_BLOCK = 16
"""Rows in a tile. A threadgroup computes a few tiles; its SIMD groups share out the columns."""


def simds_for(columns: int) -> int:
    return min(max(columns // 256, 1), 8)


def bind_codebooks(*formats: WeightFormat) -> tuple[dict[str, mx.array], list[str], int]:
    """Kernel inputs, an expression for each format's codebook, and the largest one's size."""
    inputs, names = {}, []
    for format in formats:
        names.append("(const device uint*)x")  # never read
        if (words := format.codebook) is not None:
            names[-1] = f"book{formats.index(format)}"
            inputs[names[-1]] = words
    return inputs, names, max((words.size for words in inputs.values()), default=4)


def ragged_columns(*columns: int) -> str | None:
    ragged = [n for n in columns if n % 128]
    return f"a matrix has {ragged[0]} columns, not a multiple of 128" if ragged else None


@dataclass(frozen=True)
class MatVec(Op):
    formats: tuple[WeightFormat, ...]
    results: tuple[mx.Dtype, ...]
    dtype: mx.Dtype
    columns: int
    tokens: int
    groups: int = 0
    norm_eps: float | None = None

    def reference(
        self, x: mx.array, matrices: Sequence[Matrix], norm: mx.array | None
    ) -> list[mx.array]:
        if self.norm_eps is not None:
            x = rms(x, norm, self.norm_eps)
        if self.groups:
            x = mx.unflatten(x, -1, (self.groups, -1))
            parts = [exact_product(x[..., g, :], matrices[0].select(g)) for g in range(self.groups)]
            return [mx.concatenate(parts, axis=-1).astype(self.results[0])]
        return [exact_product(x, m).astype(r) for m, r in zip(matrices, self.results, strict=True)]

    def kernel(
        self, target: Target, x: mx.array, matrices: Sequence[Matrix], norm: mx.array | None
    ) -> list[mx.array]:
        leading, stack = x.shape[:-1], max(self.groups, 1)
        formats = list(dict.fromkeys(self.formats))
        inputs, books, table = bind_codebooks(*formats)
        inputs["x"] = x
        if norm is not None:
            inputs["norm"] = norm
        entries, outputs = [], {}
        for n, (matrix, result) in enumerate(zip(matrices, self.results, strict=True)):
            planes, expression = matrix.bind(f"m{n}")
            inputs |= planes
            outputs[f"out{n}"] = ((*leading, stack * matrix.rows), result)
            rows = f"m{n}w_shape[{int(self.groups > 0)}]"
            entries.append(f"X({n}, {formats.index(matrix.format)}, {expression}, {rows}, out{n})")
        decoders = [f"X({n}, {books[n]}, {f.kernel_type})" for n, f in enumerate(formats)]
        # Short rows come in pairs of tiles, which share the work of reading x.
        tiles = 2 if self.columns <= 2048 else 1
        blocks = sum(-(-matrix.rows // (ROW_BLOCK * tiles)) for matrix in matrices)
        return target.launch(
            "matvec",
            inputs,
            outputs,
            groups=(blocks, stack, 1),
            simds=simds_for(self.columns),
            template={
                "T": self.dtype,
                "COLUMNS": self.columns,
                "TOKENS": self.tokens,
                "TILES": tiles,
                "TILED": self.tokens >= target.tuning.tiled_from,
                "STACK": stack,
                "TABLE": table,
                "NORMED": norm is not None,
            },
            defines={
                "MATRICES(X)": " ".join(entries),
                "DECODERS(X)": " ".join(decoders),
                "NORM": "x" if norm is None else "norm",
                "NORM_EPS": self.norm_eps or 0.0,
            },
            # It waits on memory, so more threads on a core gain more than more registers do.
            resident=4,
        )

    def unsupported(self) -> str | None:
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, stack = Draw(), (self.groups,) if self.groups else ()
        matrices = [
            random_matrix(format, draw, *stack, size.rows + 8 * n, self.columns)
            for n, format in enumerate(self.formats)
        ]
        x = draw.normal(self.tokens, max(self.groups, 1) * self.columns, dtype=self.dtype)
        return x, matrices, None if self.norm_eps is None else draw.gains(self.columns)
