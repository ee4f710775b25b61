"""Products with weight matrices in plain MLX: the references, and MLX's own tuned ops."""

from __future__ import annotations

import mlx.core as mx

from ..formats.matrix import Matrix

_SLAB_VALUES = 1 << 26
"""The most weights that are dequantised at once."""


def exact_product(x: mx.array, matrix: Matrix, ids: mx.array | None = None) -> mx.array:
    """float32 `x @ matrix.T` on the dequantised weights.

    With `ids`, row i of `x: [n, columns]` is multiplied by matrix `ids[i]` of a stack.
    """
    x = x.astype(mx.float32)
    if ids is not None and ids.size < matrix.planes[0].shape[0]:
        matrix, ids = matrix.select(ids), mx.arange(ids.size)
    stacked = 1 if ids is None else matrix.planes[0].shape[0]
    slab = max(1, _SLAB_VALUES // (stacked * x.shape[-1]))
    parts = []
    for start in range(0, matrix.rows, slab):
        weights = matrix.select((..., slice(start, start + slab), slice(None))).dequantize()
        if ids is None:
            parts.append(x @ weights.T)
        else:
            parts.append(mx.gather_mm(x[:, None], weights.swapaxes(1, 2), rhs_indices=ids)[:, 0])
    return mx.concatenate(parts, axis=-1)


def native_product(x: mx.array, matrix: Matrix) -> mx.array:
    """`x @ matrix.T` in the type of `x`, for a format that is native to it. Stacks broadcast."""
    return matrix.format.matmul(x, matrix.planes)


def native_gather(x: mx.array, matrix: Matrix, ids: mx.array, *, ordered: bool) -> mx.array:
    """As `exact_product` with `ids`, for a format that is native to the type of `x`."""
    return matrix.format.gather_matmul(x[:, None], matrix.planes, ids, ordered)[:, 0]
