"""Affine quantisation by least squares, weighted by calibration activations if there are any.

`mx.quantize` spans each group from its least value to its greatest. With four or eight levels that
spends most of them on outliers, and it cannot be told which errors matter.
"""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from ..formats.matrix import Affine, Matrix, Planes

RUN = 32
"""GPTQ's error feedback stays within runs of this many columns, so calibration needs only the
`RUN` x `RUN` diagonal blocks of the inputs' second moments (the Hessian)."""

_SPANS = (1.0, 0.75, 0.5)
"""The fit finds local minima, so it starts from each of these fractions of a group's range."""
_ROUNDS = 3
DAMPING = 0.02
"""Added to the moments' diagonal, since other text may use columns that calibration did not."""
_SLAB = 1 << 24
"""Values fitted at a time. The fit holds about ten float32 copies of them."""


def requantize(stack: Matrix, format: Affine, moments: np.ndarray | None = None) -> Matrix:
    """Quantise a stack `[experts, rows, columns]` to `format`.

    `moments`, from `importance.measure`, is `[experts, columns / RUN, RUN, RUN]`.
    """
    step, parts = max(1, _SLAB // stack.select(0).dequantize().size), []
    for start in range(0, stack.planes[0].shape[0], step):
        part = slice(start, start + step)
        values = stack.select(part).dequantize()
        parts.append(_fit(values, format, None if moments is None else moments[part]))
        mx.eval(parts[-1])
    return Matrix(format, tuple(mx.concatenate(list(plane)) for plane in zip(*parts, strict=True)))


def _fit(values: mx.array, format: Affine, moments: np.ndarray | None) -> Planes:
    x = mx.unflatten(values, -1, (-1, format.group))
    if moments is None:
        scales, biases = scales_and_biases(x, mx.ones((format.group,)), format)
        codes = _nearest(x, scales, biases, format).flatten(-2)
    else:
        typical = np.einsum("erii->e", moments, dtype=np.float64) / values.shape[-1]
        moments = moments / np.maximum(typical, 1e-30)[:, None, None, None] + DAMPING * np.eye(RUN)
        weights = mx.array(np.einsum("erii->eri", moments).astype(np.float32))
        scales, biases = scales_and_biases(x, weights.reshape(len(x), 1, -1, format.group), format)
        codes = _gptq_codes(values, scales, biases, moments, format)
    return _pack(codes, format.bits), *(p[..., 0].astype(format.dtype) for p in (scales, biases))


def _nearest(x: mx.array, scale: mx.array, bias: mx.array, format: Affine) -> mx.array:
    return mx.clip(mx.round((x - bias) / mx.where(scale == 0, 1, scale)), 0, (1 << format.bits) - 1)


def scales_and_biases(x: mx.array, weights: mx.array, format: Affine) -> tuple[mx.array, mx.array]:
    """For each group, the scale and bias that make `sum(weights * error ** 2)` small."""
    weights = weights / weights.sum(axis=-1, keepdims=True)

    def mean(array: mx.array) -> mx.array:
        return (weights * array).sum(axis=-1, keepdims=True)

    low, high, centre = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True), mean(x)
    centred, top = x - centre, (1 << format.bits) - 1
    least, scales, biases = mx.array(mx.inf), mx.zeros_like(low), low
    for span in _SPANS:
        scale, bias = span * (high - low) / top, centre + span * (low - centre)
        for _ in range(_ROUNDS):
            codes = _nearest(x, scale, bias, format)
            middle = mean(codes)
            codes = codes - middle
            spread = mean(codes * codes)
            scale = mx.where(spread > 1e-8, mean(codes * centred) / spread, scale)
            # Rounded as it will be stored, so that the bias makes up for that rounding.
            scale = scale.astype(format.dtype).astype(mx.float32)
            bias = centre - scale * middle
        bias = bias.astype(format.dtype).astype(mx.float32)
        error = mean((_nearest(x, scale, bias, format) * scale + bias - x).square())
        better, least = error < least, mx.minimum(error, least)
        scales, biases = mx.where(better, scale, scales), mx.where(better, bias, biases)
    return scales, biases


def _gptq_codes(
    values: mx.array, scales: mx.array, biases: mx.array, moments: np.ndarray, format: Affine
) -> mx.array:
    """Round each run's columns in turn, each compensating for the errors of those before it.

    With `moments = U D U^T` and U unit upper triangular, the cost `e^T moments e` is a weighted
    sum of the squares of `U^T e`, whose entry j depends only on columns up to j. This is GPTQ's
    rule, kept within runs.
    """
    upper = np.linalg.cholesky(moments[..., ::-1, ::-1])[..., ::-1, ::-1]
    unit = upper / np.einsum("erii->eri", upper)[..., None, :]
    carry = mx.array(np.ascontiguousarray(unit.swapaxes(-1, -2), np.float32))
    # `[count, runs, RUN, rows]`, so that one column of every run is one step.
    x = mx.contiguous(mx.unflatten(values.swapaxes(1, 2), 1, (-1, RUN)))
    scale, bias = (
        mx.repeat(plane.transpose(0, 2, 3, 1), format.group // RUN, axis=1)
        for plane in (scales, biases)
    )
    errors, codes = mx.zeros_like(x), []
    for column in (slice(j, j + 1) for j in range(RUN)):
        codes.append(_nearest(x[:, :, column] + carry[:, :, column] @ errors, scale, bias, format))
        errors[:, :, column] = x[:, :, column] - (codes[-1] * scale + bias)
    return mx.concatenate(codes, axis=2).flatten(1, 2).swapaxes(1, 2)


def _pack(codes: mx.array, bits: int) -> mx.array:
    """MLX's packing is one little-endian stream of bits, so eight codes fill `bits` bytes."""
    eights = mx.unflatten(codes.astype(mx.uint32), -1, (-1, 8))
    words = (eights << mx.arange(0, 8 * bits, bits, dtype=mx.uint32)).sum(axis=-1, keepdims=True)
    return words.view(mx.uint8)[..., :bits].flatten(-2).view(mx.uint32)
