"""Products with weight matrices. `plan_for` picks a way to multiply, and the rest runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

import mlx.core as mx

from ..backend import Backend
from ..backend.tuning import NEVER
from ..formats.adjacent import are_adjacent
from ..formats.matrix import Dense, Matrix
from .by_expert import FEWEST, ByExpert, Pairs
from .cursor import RING_SLACK
from .matmul import Dequantize, MatMul, tile_size
from .matvec import (
    MAX_MATRICES,
    TILE_COLUMNS,
    TILE_ROWS,
    MatVec,
    rows_per_threadgroup,
    token_bucket,
)
from .mlx_matmul import Kind, MlxMatMul
from .products import exact_product
from .rope import rms
from .small_inputs import DEVICE_FROM

Norm = tuple[mx.array, float]
"""The weight and epsilon of an RMSNorm."""
_SLAB_VALUES = 1 << 28
"""About how many weights of a stack are dequantised at a time."""
_SLAB_ROWS = 64
"""A slab has whole tiles of MLX's matmul."""


class Plan(Enum):
    MATVEC = auto()
    """Our fused matrix-vector kernels."""
    TILES = auto()
    """Our matmul, which decodes the weights straight into matrix tiles."""
    DEQUANTIZE = auto()
    """Dequantise the matrix once, or a stack slab by slab, for MLX's dense matmul."""
    MLX = auto()
    """MLX's own matmul for that format."""
    EXACT = auto()
    """Plain MLX in float32."""


def plan_for(
    backend: Backend, matrix: Matrix, tokens: int, columns: int, dtype: mx.Dtype, result: mx.Dtype
) -> Plan:
    """How to multiply so many tokens of `dtype` by `matrix`, for an output of type `result`."""
    # A float32 result is asked for where rounding would change a top-k or a compressed row. MLX
    # gives one only by widening the weights on every call, which quantised ones do not merit.
    precise = isinstance(matrix.format, Dense) and result != dtype
    native = matrix.format.native(dtype) and not precise
    if backend.target is None:
        # On the CPU, MLX decodes a quantised matrix anew for each token.
        quick = tokens <= 2 or mx.default_device().type == mx.gpu
        return Plan.MLX if native and quick else Plan.EXACT
    tuning = backend.target.tuning
    # With more tokens than a pass of drafts has, MLX's matmuls come before our decode kernels.
    few = tokens <= min(tuning.matvec_tokens, RING_SLACK)
    if native and tuning.mlx_matmuls and (not few or columns % TILE_COLUMNS):
        return Plan.MLX
    # Too small to merit a kernel: narrower than a tile, or passed in Metal's constant memory.
    if columns < TILE_COLUMNS or matrix.planes[-1].size < DEVICE_FROM:
        return Plan.EXACT
    # Nor does a head of a few rows merit a warning that its columns do not fill whole tiles.
    if matrix.rows < TILE_ROWS and columns % TILE_COLUMNS:
        return Plan.EXACT
    if tokens <= tuning.matvec_tokens:
        return Plan.MATVEC
    # Not in float32, where MLX's matmul may round its inputs to TF32.
    if tokens >= tuning.dequantize_from and dtype == result == mx.bfloat16:
        return Plan.DEQUANTIZE
    return Plan.TILES


def plan_for_experts(
    backend: Backend, stack: Matrix, pairs: int, columns: int, dtype: mx.Dtype
) -> Plan:
    """Any plan but MATVEC, for (token, expert) pairs that `FewExperts` does not take."""
    if backend.target is None:
        # FP4, the usual format of experts, is about eight times slower to dequantise on the CPU.
        return plan_for(backend, stack, pairs // (8 * len(stack.planes[0])), columns, dtype, dtype)
    plan = plan_for(backend, stack, NEVER, columns, dtype, dtype)
    if plan in (Plan.TILES, Plan.DEQUANTIZE):
        slabs = pairs >= backend.tuning.slab_pairs_from and dtype == mx.bfloat16
        return Plan.DEQUANTIZE if slabs else Plan.TILES
    return plan


def project(
    backend: Backend,
    x: mx.array,
    matrices: Sequence[Matrix],
    results: Sequence[mx.Dtype],
    norm: Norm | None = None,
) -> list[mx.array]:
    """`x @ matrix.T` for each matrix, in the matching type of `results`."""
    tokens, columns = math.prod(x.shape[:-1]), x.shape[-1]
    plans = [
        plan_for(backend, matrix, tokens, columns, x.dtype, result)
        for matrix, result in zip(matrices, results, strict=True)
    ]
    fused = [n for n, plan in enumerate(plans) if plan is Plan.MATVEC]
    done: dict[int, mx.array] = {}
    weight, eps = norm or (None, None)
    for start in range(0, len(fused), MAX_MATRICES):
        some = fused[start : start + MAX_MATRICES]
        together = [matrices[n] for n in some]
        op = _matvec_for(backend, x, together, [results[n] for n in some], eps)
        done.update(zip(some, backend.run(op, x, together, weight), strict=True))
    if norm and len(fused) < len(matrices):
        x = rms(x, *norm).astype(x.dtype)
    return [
        done[n] if n in done else _matmul(backend, plans[n], x, matrix, results[n])
        for n, matrix in enumerate(matrices)
    ]


def project_groups(backend: Backend, x: mx.array, stack: Matrix) -> mx.array:
    """`x: [..., groups * columns]`, each group by its matrix -> `[..., groups * rows]`."""
    leading, groups = x.shape[:-1], len(stack.planes[0])
    tokens, columns = math.prod(leading), x.shape[-1] // groups
    if op := groups_matvec(backend, x, stack):
        return backend.run(op, x, [stack], None)[0]
    plan = plan_for(backend, stack, tokens, columns, x.dtype, x.dtype)
    x = x.reshape(tokens, groups, columns)
    if plan in (Plan.MLX, Plan.DEQUANTIZE):
        out = _matmul(backend, plan, x.swapaxes(0, 1), stack, x.dtype, "groups")
    else:
        # Slices are views, where indexing would copy each matrix.
        views = zip(*(mx.split(plane.flatten(0, 1), groups) for plane in stack.planes), strict=True)
        matrices = [Matrix(stack.format, planes) for planes in views]
        each = (project(backend, x[:, g], [matrices[g]], [x.dtype]) for g in range(groups))
        out = mx.stack([product for (product,) in each])
    return out.swapaxes(0, 1).reshape(*leading, -1)


def groups_matvec(backend: Backend, x: mx.array, stack: Matrix) -> MatVec | None:
    """The op that `project_groups` runs for an input like `x`, if that is a `MatVec`."""
    groups = len(stack.planes[0])
    tokens, columns = math.prod(x.shape[:-1]), x.shape[-1] // groups
    if plan_for(backend, stack, tokens, columns, x.dtype, x.dtype) is not Plan.MATVEC:
        return None
    return _matvec_for(backend, x, [stack], [x.dtype], None, groups)


def project_experts(
    backend: Backend, x: mx.array, stack: Matrix, ids: mx.array, *, ordered: bool
) -> mx.array:
    """Row i of `x` by matrix `ids[i]`. If they are `ordered`, the ids ascend."""
    count = ids.size
    plan = plan_for_experts(backend, stack, count, x.shape[-1], x.dtype)
    if plan is Plan.MLX:
        return _mlx_matmul(backend, x, stack, "sorted" if ordered else "experts", ids)
    if plan is Plan.DEQUANTIZE:
        return _by_slabs(backend, x, stack, "sorted" if ordered else "experts", ids)
    if plan is Plan.EXACT:
        return exact_product(x, stack, ids).astype(x.dtype)
    if count < FEWEST:
        x, ids = mx.tile(x, (FEWEST, 1)), mx.tile(ids, FEWEST)
    return project_pairs(backend, x, stack, pairs_of(backend, ids, stack, x.dtype))[:count]


def pairs_of(backend: Backend, ids: mx.array, stack: Matrix, dtype: mx.Dtype) -> Pairs:
    experts = len(stack.planes[0])
    return backend.run(ByExpert(tile_size(backend.target, dtype, ids.size / experts)), ids, experts)


def project_pairs(backend: Backend, x: mx.array, stack: Matrix, pairs: Pairs) -> mx.array:
    """Each row of `x` by the matrices of its pairs, on our kernel."""
    tile = tile_size(backend.target, x.dtype, pairs.ids.size / len(stack.planes[0]))
    op = MatMul(stack.format, x.dtype, x.dtype, x.shape[-1], True, tile)
    return backend.run(op, x, stack, pairs)


def dequantize(backend: Backend, matrix: Matrix, dtype: mx.Dtype, columns: int) -> mx.array:
    if isinstance(matrix.format, Dense):
        return matrix.planes[0].astype(dtype)
    return backend.run(Dequantize(matrix.format, dtype, columns), matrix)


def _by_slabs(backend: Backend, x: mx.array, stack: Matrix, kind: Kind, ids: mx.array) -> mx.array:
    """Dequantise the same few rows of every expert at a time, for MLX's dense expert matmul.

    Slabs of whole experts would need the host to wait and see which pairs fall in each.
    """
    columns, parts = x.shape[-1], list[mx.array]()
    rows = max(_SLAB_VALUES // (len(stack.planes[0]) * columns * _SLAB_ROWS), 1) * _SLAB_ROWS
    for start in range(0, stack.rows, rows):
        slab = stack.select((slice(None), slice(start, start + rows)))
        # Each waits for the one before, or MLX might hold them all in memory at once.
        slab = Matrix(slab.format, tuple(mx.depends(list(slab.planes), parts[-1:] or [x])))
        dense = Matrix(Dense(x.dtype), (dequantize(backend, slab, x.dtype, columns),))
        parts.append(_mlx_matmul(backend, x, dense, kind, ids))
    return mx.concatenate(parts, axis=-1)


def _matvec_for(
    backend: Backend,
    x: mx.array,
    matrices: list[Matrix],
    results: list[mx.Dtype],
    eps: float | None,
    groups: int = 0,
) -> MatVec:
    stack, tokens = max(groups, 1), token_bucket(backend.tuning, math.prod(x.shape[:-1]))
    rows, columns = stack * sum(matrix.rows for matrix in matrices), x.shape[-1] // stack
    block = rows_per_threadgroup(backend.tuning, tokens, rows, columns)
    formats, adjacent = tuple(matrix.format for matrix in matrices), are_adjacent(matrices)
    return MatVec(formats, tuple(results), x.dtype, columns, tokens, groups, eps, block, adjacent)


def _matmul(
    backend: Backend,
    plan: Plan,
    x: mx.array,
    matrix: Matrix,
    result: mx.Dtype,
    kind: Kind = "matrix",
) -> mx.array:
    if plan is Plan.EXACT:
        return exact_product(x, matrix).astype(result)
    if plan is Plan.TILES:
        tile = tile_size(backend.target, x.dtype)
        op = MatMul(matrix.format, result, x.dtype, x.shape[-1], False, tile)
        return mx.unflatten(backend.run(op, x.flatten(0, -2), matrix, None), 0, x.shape[:-1])
    if plan is Plan.DEQUANTIZE:
        matrix = Matrix(Dense(x.dtype), (dequantize(backend, matrix, x.dtype, x.shape[-1]),))
    return _mlx_matmul(backend, x, matrix, kind).astype(result)


def _mlx_matmul(
    backend: Backend, x: mx.array, matrix: Matrix, kind: Kind, ids: mx.array | None = None
) -> mx.array:
    op = MlxMatMul(matrix.format, x.dtype, x.shape[-1], kind)
    # A backend without kernels uses MLX's matmuls too, where it would run any other op's reference.
    return backend.run(op, x, matrix, ids) if backend.target else op.kernel(None, x, matrix, ids)
