"""A few tokens times several matrices that share an input, in one launch.

x         [..., columns], or [..., groups * columns] for a stack with one matrix per group
matrices  any mix of formats
norm      [columns], if x is to be RMS-normed first
->        one [..., rows] per matrix; groups are concatenated
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import SIMD
from ..backend.tuning import Tuning
from ..formats.adjacent import bind_adjacent, make_adjacent
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from .joined import ALONE, Joined
from .products import exact_product
from .rope import rms
from .small_inputs import DEVICE_FROM

TILE_TOKENS = 8
"""How many tokens share one decoding of a matrix. More are taken in bundles of so many."""
MAX_BUFFERS = 31
"""Metal's limit on a kernel's arguments. Each `_shape` that a kernel names is one of them."""
MAX_MATRICES = 7
"""Each binds up to four buffers: its output, and its planes and codebook. Three are left over."""
TILE_ROWS = 16
TILE_COLUMNS = 128
_BAND = 4
"""Without tiles, the most rows that a SIMD group takes."""


def token_bucket(tuning: Tuning, tokens: int) -> int:
    """The `tokens` of the variant that serves so many. A tile costs the same for 2 as for 8."""
    return tokens if tokens == 1 or tokens < tuning.tiled_from else TILE_TOKENS


def example_tokens(bucket: int, size: Size) -> int:
    """How many tokens an example has. By default, one bundle and part of another."""
    if bucket < TILE_TOKENS:
        return bucket
    tokens = size.batch * size.tokens
    return tokens if 1 < tokens <= TILE_TOKENS else TILE_TOKENS + 3


def rows_per_threadgroup(tuning: Tuning, tokens: int, rows: int, columns: int) -> int:
    """For a launch with so many `rows` in all."""
    if tokens >= tuning.tiled_from:
        return TILE_ROWS * (2 if columns <= tuning.paired_tiles_columns else 1)
    filling = (block for block in tuning.untiled_rows if rows >= 2 * tuning.cores * block)
    return next(filling, tuning.untiled_rows[-1])


def dots_for(tiled: bool) -> str:
    """The inner loop in `kernels/include/dots.h`. The other is left out of the kernel's source."""
    return "dsv4::TileDots" if tiled else "dsv4::RowDots"


@cache
def _counts(*numbers: int) -> mx.array:
    """An evaluated array of them, padded so that Metal gets it in the `device` address space."""
    host = mx.array([*numbers, *[0] * (DEVICE_FROM - len(numbers))], mx.int32)
    # On CUDA, an array that the GPU wrote stays there; one from the host may migrate.
    counts = host | host
    mx.eval(counts)
    return counts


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
    ragged = [n for n in columns if n % TILE_COLUMNS]
    return f"a matrix has {ragged[0]} columns, not a multiple of 128" if ragged else None


@dataclass(frozen=True)
class MatVec(Op):
    formats: tuple[WeightFormat, ...]
    results: tuple[mx.Dtype, ...]
    dtype: mx.Dtype
    columns: int
    tokens: int
    """From `token_bucket`: exactly so many, or any number if that is `TILE_TOKENS`."""
    groups: int = 0
    norm_eps: float | None = None
    block: int = TILE_ROWS
    """From `rows_per_threadgroup`."""
    adjacent: bool = False
    """Whether each matrix is bound as one buffer; see `formats/adjacent.py`."""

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
        self,
        target: Target,
        x: mx.array,
        matrices: Sequence[Matrix],
        norm: mx.array | None,
        merge: Joined = ALONE,
    ) -> list[mx.array]:
        """With `merge`, x is the parts of one token's split attention."""
        leading, stack = x.shape[:2] if merge.inputs else x.shape[:-1], max(self.groups, 1)
        formats = list(dict.fromkeys(self.formats))
        inputs, books, table = bind_codebooks(*formats)
        inputs |= {"x": x, **merge.inputs}
        if norm is not None:
            inputs["norm"] = norm
        rows = [f"m{n}w_shape[{int(self.groups > 0)}]" for n in range(len(matrices))]
        count = str(self.tokens)
        # Shapes cost the host less than an array does, but each takes a buffer.
        buffers = len(inputs) + sum(3 if self.adjacent else len(m.planes) + 2 for m in matrices)
        if self.tokens == TILE_TOKENS or buffers > MAX_BUFFERS:
            inputs["counts"] = _counts(math.prod(leading), *(matrix.rows for matrix in matrices))
            rows = [f"counts[{n + 1}]" for n in range(len(matrices))]
            count = "counts[0]" if self.tokens == TILE_TOKENS else count
        entries, outputs = [], {}
        for n, (matrix, result) in enumerate(zip(matrices, self.results, strict=True)):
            if self.adjacent:
                planes, expression = bind_adjacent(matrix, f"m{n}", f"STACK * {rows[n]}")
            else:
                planes, expression = matrix.bind(f"m{n}")
            inputs |= planes
            outputs[f"out{n}"] = ((*leading, stack * matrix.rows), result)
            decoder = formats.index(matrix.format)
            entries.append(f"X({n}, {decoder}, {expression}, {rows[n]}, out{n})")
        decoders = [f"X({n}, {books[n]}, {f.kernel_type})" for n, f in enumerate(formats)]
        tiled = self.tokens >= target.tuning.tiled_from and self.block >= TILE_ROWS
        blocks = sum(-(-matrix.rows // self.block) for matrix in matrices)
        return target.launch(
            "matvec",
            inputs,
            outputs,
            groups=(blocks * -(-math.prod(leading) // self.tokens), stack, 1),
            simds=self._simds(tiled),
            template={
                "T": self.dtype,
                "COLUMNS": self.columns,
                "TOKENS": self.tokens,
                "ROWS": self.block,
                "STACK": stack,
                "TABLE": table,
                "NORMED": norm is not None,
            },
            defines={
                "DOTS": dots_for(tiled),
                "COUNT": count,
                "MATRICES(X)": " ".join(entries),
                "DECODERS(X)": " ".join(decoders),
                "NORM": "x" if norm is None else "norm",
                "NORM_EPS": self.norm_eps or 0.0,
                **merge.defines,
            },
            # It waits on memory, so more threads on a core gain more than more registers do.
            # Without tiles, a thread holds more rows and needs the registers.
            resident=4 if tiled and not merge.inputs else 2,
        )

    def _simds(self, tiled: bool) -> int:
        if tiled:
            return min(max(self.columns // 256, 1), 8)
        # A pass of a SIMD group takes 32 columns a lane. Threadgroups with few rows give each
        # pass a SIMD group of its own, and the others split a row in two.
        passes, bands = -(-self.columns // (32 * SIMD)), -(-self.block // _BAND)
        return min(passes, 8) if bands == 1 else bands * min(passes, 2)

    def unsupported(self) -> str | None:
        if len(self.formats) > MAX_MATRICES:
            return f"one launch takes at most {MAX_MATRICES} matrices"
        return ragged_columns(self.columns)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, stack = Draw(), (self.groups,) if self.groups else ()
        matrices = [
            random_matrix(format, draw, *stack, size.rows + 8 * n, self.columns)
            for n, format in enumerate(self.formats)
        ]
        if self.adjacent:
            matrices = list(map(make_adjacent, matrices))
        tokens = example_tokens(self.tokens, size)
        x = draw.normal(tokens, max(self.groups, 1) * self.columns, dtype=self.dtype)
        return x, matrices, None if self.norm_eps is None else draw.gains(self.columns)
