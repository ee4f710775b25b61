"""Fits MLX's affine format to a matrix, by weighted least squares.

`mx.quantize` spans each group from its least value to its greatest. With four or eight levels that
spends most of them on outliers, and it cannot be told which columns matter.
"""

from __future__ import annotations

import mlx.core as mx

from ..ops.matrix import Affine, Matrix, Planes

_SPANS = (1.0, 0.75, 0.5)
"""The fit finds local minima, so it starts from each of these fractions of a group's range."""
_ROUNDS = 3
_SLAB = 1 << 24
"""Values fitted at a time. The fit holds about ten float32 copies of them."""


def requantize(stack: Matrix, format: Affine, importance: mx.array | None = None) -> Matrix:
    """A stack `[count, rows, columns]` in `format`; `importance` is `[count, columns]`."""
    step, parts = max(1, _SLAB // stack.select(0).dequantize().size), []
    for start in range(0, stack.planes[0].shape[0], step):
        values = stack.select(slice(start, start + step)).dequantize()
        weights = (
            mx.ones(values.shape[-1:]) if importance is None else importance[start : start + step]
        )
        parts.append(fit(values, mx.expand_dims(weights, -2), format))
        mx.eval(parts[-1])
    return Matrix(format, tuple(mx.concatenate(list(plane)) for plane in zip(*parts, strict=True)))


def fit(values: mx.array, weights: mx.array, format: Affine) -> Planes:
    """The planes that make `sum(weights * error ** 2)` small in each group."""
    top = (1 << format.bits) - 1
    x, w = (mx.unflatten(array, -1, (-1, format.group)) for array in (values, weights))
    # No column is ignored altogether: other text may use what the calibration text did not.
    w = w + 1e-3 * w.mean(axis=-1, keepdims=True) + 1e-30
    w = w / w.sum(axis=-1, keepdims=True)

    def mean(array: mx.array) -> mx.array:
        return (w * array).sum(axis=-1, keepdims=True)

    def nearest(scale: mx.array, bias: mx.array) -> mx.array:
        return mx.clip(mx.round((x - bias) / mx.where(scale == 0, 1, scale)), 0, top)

    low, high, centre = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True), mean(x)
    centred = x - centre
    least, scales, biases = mx.array(mx.inf), mx.zeros_like(low), low
    for span in _SPANS:
        scale, bias = span * (high - low) / top, centre + span * (low - centre)
        for _ in range(_ROUNDS):
            codes = nearest(scale, bias)
            middle = mean(codes)
            codes = codes - middle
            spread = mean(codes * codes)
            scale = mx.where(spread > 1e-8, mean(codes * centred) / spread, scale)
            # Rounded as it will be stored, so that the bias makes up for that rounding.
            scale = scale.astype(format.dtype).astype(mx.float32)
            bias = centre - scale * middle
        bias = bias.astype(format.dtype).astype(mx.float32)
        error = mean((nearest(scale, bias) * scale + bias - x).square())
        scales, biases = (
            mx.where(error < least, scale, scales),
            mx.where(error < least, bias, biases),
        )
        least = mx.minimum(error, least)
    codes = _pack(nearest(scales, biases).flatten(-2), format.bits)
    return codes, scales[..., 0].astype(format.dtype), biases[..., 0].astype(format.dtype)


def _pack(codes: mx.array, bits: int) -> mx.array:
    """MLX's packing is one little-endian stream of bits, so eight codes fill `bits` bytes."""
    eights = mx.unflatten(codes.astype(mx.uint32), -1, (-1, 8))
    words = (eights << mx.arange(0, 8 * bits, bits, dtype=mx.uint32)).sum(axis=-1, keepdims=True)
    return words.view(mx.uint8)[..., :bits].flatten(-2).view(mx.uint32)
