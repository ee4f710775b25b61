"""Chooses how to multiply by a weight matrix: our kernels, MLX's own ops, or dequantising."""

from __future__ import annotations

import math
from collections.abc import Sequence

import mlx.core as mx

from ..backend import Backend
from ..formats.matrix import Dense, Matrix
from .by_expert import FEWEST, ByExpert, Pairs
from .matmul import Dequantize, MatMul, tile_size
from .matvec import MAX_TOKENS, MatVec
from .products import exact_product, native_gather, native_product
from .rope import rms

NARROWEST = 128
"""A matrix with fewer columns than one tile has is too small to merit a kernel."""
_DEQUANTIZE_FROM = 256
"""From this many tokens on, dequantising once for MLX's dense matmul beats decoding in tiles."""

Norm = tuple[mx.array, float]
"""The weight and epsilon of an RMS norm."""


def on_kernel(backend: Backend, matrix: Matrix, dtype: mx.Dtype, result: mx.Dtype) -> bool:
    """Whether one of our kernels multiplies `dtype` activations by `matrix`."""
    if backend.target is None or matrix.rows < 8:
        return False
    return not (backend.target.tuning.mlx_matmuls and _native(matrix, dtype, result))


def _on_kernel(backend: Backend, x: mx.array, matrix: Matrix, result: mx.Dtype) -> bool:
    return x.shape[-1] >= NARROWEST and on_kernel(backend, matrix, x.dtype, result)


def _native(matrix: Matrix, dtype: mx.Dtype, result: mx.Dtype) -> bool:
    # A float32 result is asked for where rounding would change a choice or a pooled row. MLX gives
    # one only by widening the weights on every call, which quantised ones do not merit.
    precise = isinstance(matrix.format, Dense) and result != dtype
    return matrix.format.native(dtype) and not precise


def project(
    backend: Backend,
    x: mx.array,
    matrices: Sequence[Matrix],
    results: Sequence[mx.Dtype],
    norm: Norm | None = None,
) -> list[mx.array]:
    """`x @ matrix.T` for each matrix, in the matching type of `results`."""
    tokens = math.prod(x.shape[:-1])
    fused = [
        n
        for n, (matrix, result) in enumerate(zip(matrices, results, strict=True))
        if tokens <= MAX_TOKENS and _on_kernel(backend, x, matrix, result)
    ]
    done: dict[int, mx.array] = {}
    if fused:
        weight, eps = norm or (None, None)
        formats = tuple(matrices[n].format for n in fused)
        op = MatVec(formats, tuple(results[n] for n in fused), x.dtype, x.shape[-1], tokens, 0, eps)
        done.update(zip(fused, backend.run(op, x, [matrices[n] for n in fused], weight)))  # noqa: B905
    if norm and len(fused) < len(matrices):
        x = rms(x, *norm).astype(x.dtype)
    return [
        done[n] if n in done else _product(backend, x, matrix, results[n])
        for n, matrix in enumerate(matrices)
    ]


def _product(backend: Backend, x: mx.array, matrix: Matrix, result: mx.Dtype) -> mx.array:
    if not _on_kernel(backend, x, matrix, result):
        tokens = math.prod(x.shape[:-1])
        native = _native(matrix, x.dtype, result) and _worth_native(backend, tokens)
        return (native_product if native else exact_product)(x, matrix).astype(result)
    if _dequantize_first(x, result):
        return x @ dequantize(backend, matrix, x.dtype, x.shape[-1]).T
    tile = tile_size(backend.target, x.dtype)
    op = MatMul(matrix.format, result, x.dtype, x.shape[-1], False, tile)
    return mx.unflatten(backend.run(op, x.flatten(0, -2), matrix, None), 0, x.shape[:-1])


def _worth_native(backend: Backend, tokens_per_matrix: int) -> bool:
    # What our kernels leave is small, and on CUDA MLX takes minutes to compile its own.
    if backend.target and not backend.target.tuning.mlx_matmuls:
        return False
    # On the CPU, MLX decodes a quantised matrix anew for each token, and only float32 uses BLAS.
    return tokens_per_matrix <= 2 or mx.default_device().type == mx.gpu


def _dequantize_first(x: mx.array, result: mx.Dtype) -> bool:
    # Not in float32, where MLX's matmul may round its inputs to TF32.
    return x.dtype == result == mx.bfloat16 and math.prod(x.shape[:-1]) >= _DEQUANTIZE_FROM


def dequantize(backend: Backend, matrix: Matrix, dtype: mx.Dtype, columns: int) -> mx.array:
    if isinstance(matrix.format, Dense):
        return matrix.planes[0].astype(dtype)
    return backend.run(Dequantize(matrix.format, dtype, columns), matrix)


def project_groups(backend: Backend, x: mx.array, stack: Matrix) -> mx.array:
    """`x: [..., groups * columns]`, each group by its matrix -> `[..., groups * rows]`."""
    leading, groups = x.shape[:-1], stack.planes[0].shape[0]
    tokens, columns = math.prod(leading), x.shape[-1] // groups
    kernel = on_kernel(backend, stack, x.dtype, x.dtype)
    if kernel and tokens <= MAX_TOKENS:
        op = MatVec((stack.format,), (x.dtype,), x.dtype, columns, tokens, groups)
        return backend.run(op, x, [stack], None)[0]
    x = x.reshape(tokens, groups, columns)
    by_group = x.swapaxes(0, 1)
    if not kernel and stack.format.native(x.dtype) and _worth_native(backend, tokens):
        out = native_product(by_group, stack)
    elif kernel and _dequantize_first(x[:, 0], x.dtype):
        out = by_group @ dequantize(backend, stack, x.dtype, columns).swapaxes(1, 2)
    else:
        out = mx.stack(
            [_product(backend, x[:, g], stack.select(g), x.dtype) for g in range(groups)]
        )
    return out.swapaxes(0, 1).reshape(*leading, -1)


def pairs_of(backend: Backend, ids: mx.array, stack: Matrix, dtype: mx.Dtype) -> Pairs:
    return backend.run(ByExpert(tile_size(backend.target, dtype)), ids, len(stack.planes[0]))


def project_pairs(backend: Backend, x: mx.array, stack: Matrix, pairs: Pairs) -> mx.array:
    """Each row of `x` by the matrices of its pairs, on our kernel."""
    tile = tile_size(backend.target, x.dtype)
    op = MatMul(stack.format, x.dtype, x.dtype, x.shape[-1], True, tile)
    return backend.run(op, x, stack, pairs)


def project_experts(
    backend: Backend, x: mx.array, stack: Matrix, ids: mx.array, *, ordered: bool
) -> mx.array:
    """Row i of `x` by matrix `ids[i]`. If they are `ordered`, the ids ascend."""
    if _on_kernel(backend, x, stack, x.dtype):
        count = ids.size
        if count < FEWEST:
            x, ids = mx.tile(x, (FEWEST, 1)), mx.tile(ids, FEWEST)
        return project_pairs(backend, x, stack, pairs_of(backend, ids, stack, x.dtype))[:count]
    # FP4, the usual format of experts, is about eight times slower to dequantise on the CPU.
    tokens = ids.size // (8 * stack.planes[0].shape[0])
    if stack.format.native(x.dtype) and _worth_native(backend, tokens):
        return native_gather(x, stack, ids, ordered=ordered)
    return exact_product(x, stack, ids).astype(x.dtype)
