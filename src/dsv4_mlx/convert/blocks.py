"""Quantisers for the GGUF types in ds4's recipe, as array operations that run on the GPU.

Each takes float32 `values: [rows, columns]` and the `importance: [columns]` of an error in each
column, makes `sum(importance * error ** 2)` small, and returns the blocks as uint8 `[blocks, n]`.

A least-squares fit at 2 bits shrinks the values, and an expert's three matrices compound that. So
each block is scaled to keep its weighted norm. Its error grows a little, but the model's falls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mlx.core as mx

from ..formats.codebook_blocks import grid
from ..formats.matrix import Affine
from .quantize import scales_and_biases

Quantizer = Callable[[mx.array, mx.array], mx.array]

_STARTS = (0.8, 1.0, 1.25, 2.7)
"""IQ2_XXS's fit finds local minima, so it starts from these multiples of a likely scale. The
last suits values of one size, since the only flat entry of the codebook is also its smallest."""


def q8_0(values: mx.array, importance: mx.array) -> mx.array:
    """At 8 bits, rounding to the nearest code leaves next to nothing for importance to improve."""
    x = values.reshape(-1, 32)
    d = _half(mx.abs(x).max(axis=1, keepdims=True) / 127)
    codes = mx.clip(mx.round(_ratio(x, d)), -127, 127).astype(mx.int8)
    return _blocks(d.astype(mx.float16), codes)


def q2_k(values: mx.array, importance: mx.array) -> mx.array:
    """A value is `d * step * code - dmin * least`, with a 4-bit step and least for every 16."""
    x, weights = (mx.unflatten(a, -1, (-1, 16, 16)) for a in (values, importance))
    scales, biases = scales_and_biases(x, weights, Affine(2, 16, mx.float32))
    # The format can only subtract, so a run that lies above zero is spanned from zero.
    scales = mx.where(biases > 0, scales + biases / 3, scales)
    offsets = mx.maximum(-biases, 0)
    d, dmin = (_half(a.max(axis=-2, keepdims=True) / 15) for a in (scales, offsets))

    def codes_for(steps: mx.array, leasts: mx.array) -> mx.array:
        return mx.clip(mx.round(_ratio(x + dmin * leasts, d * steps)), 0, 3)

    def rounded(steps: mx.array, leasts: mx.array) -> mx.array:
        return codes_for(steps, leasts) * (d * steps) - dmin * leasts

    def error(steps: mx.array, leasts: mx.array) -> mx.array:
        return _sum(weights * (rounded(steps, leasts) - x).square())

    tried = [(s, m) for s in _around(_ratio(scales, d)) for m in _around(_ratio(offsets, dmin))]
    steps, leasts = _best([(error(*pair), *pair) for pair in tried])
    # Each of 32 bytes holds four codes that lie 32 columns apart.
    codes = _join(codes_for(steps, leasts).reshape(-1, 2, 4, 32).swapaxes(2, 3), 2)
    gain = _gain(x, weights, _sum(weights * rounded(steps, leasts).square()))
    return _blocks(
        (steps + 16 * leasts).reshape(-1, 16).astype(mx.uint8),
        codes.astype(mx.uint8),
        (gain * mx.concatenate([d, dmin], axis=-1)).astype(mx.float16),
    )


def iq2_xxs(values: mx.array, importance: mx.array) -> mx.array:
    """Eight values are a signed entry of a codebook times `d * (2 * step + 1) / 8`.

    There is a 4-bit step for every 32 values. Given a scale, one matrix product prices all 256
    entries, so the search is exhaustive.
    """
    x, weights = (mx.unflatten(a, -1, (-1, 8, 32)) for a in (values, importance))
    sizes, negative = _even_signs(x, weights)
    entries = mx.array(grid("IQ2_XXS")).astype(mx.float32) / 8
    terms, weighted = mx.concatenate([entries.square(), -2 * entries], axis=1).T, weights * sizes

    def search(scales: mx.array) -> tuple[mx.array, mx.array, mx.array]:
        """The best codes, and `a` and `b` such that they cost `a * s**2 - 2 * b * s` at scale s."""
        factors = mx.concatenate([(weights * scales).reshape(-1, 8), weighted.reshape(-1, 8)], 1)
        codes = (factors @ terms).argmin(axis=1).reshape(*x.shape[:-1], 4)
        chosen = entries[codes].flatten(-2)
        return codes, _sum(weights * chosen.square()), _sum(weighted * chosen)

    likely = mx.sqrt(_sum(weighted * sizes) / _sum(weights) / entries.square().mean())
    fits = [search(start * likely)[1:] for start in _STARTS]
    (scales,) = _best([(-b * b / a, mx.maximum(b / a, 0)) for a, b in fits])
    d, tried = scales.max(axis=-2, keepdims=True) / 31, []
    for steps in _around((_ratio(scales, d) - 1) / 2):
        scale = d * (2 * steps + 1)
        codes, a, b = search(scale)
        tried.append((scale * (a * scale - 2 * b), steps, codes, a))
    steps, codes, a = _best(tried)
    d = _gain(x, weights, (2 * steps + 1).square() * a)
    signs = _join(_join(negative[..., :7], 1), 7)
    words = mx.stack([_join(codes, 8), signs | steps[..., 0].astype(mx.uint32) << 28], axis=-1)
    return _blocks(d.reshape(-1, 1).astype(mx.float16), words)


def _gain(x: mx.array, weights: mx.array, squares: mx.array) -> mx.array:
    """For each block, the factor that gives it `x`'s weighted norm, from its runs' `squares`."""
    wanted = _sum(weights * x.square()).sum(axis=-2, keepdims=True)
    return mx.sqrt(_ratio(wanted, squares.sum(axis=-2, keepdims=True)))


def _even_signs(x: mx.array, weights: mx.array) -> tuple[mx.array, mx.array]:
    """`x` times the signs to store, and `[..., 8]` of whether those are negative.

    Only an even number of eight can be. Otherwise the value that it harms least gets the wrong one.
    """
    eights, harm = (mx.unflatten(a, -1, (-1, 8)) for a in (x, weights * mx.abs(x)))
    odd = (eights < 0).sum(axis=-1, keepdims=True) % 2 == 1
    negative = (eights < 0) != (odd & (harm.argmin(axis=-1, keepdims=True) == mx.arange(8)))
    return mx.where(negative, -eights, eights).flatten(-2), negative


def _best(tried: Sequence[tuple[mx.array, ...]]) -> list[mx.array]:
    """Each try is a cost and some arrays. Gives, place by place, the arrays of the cheapest."""
    best = list(tried[0])
    for other in tried[1:]:
        best = [mx.where(other[0] < best[0], a, b) for a, b in zip(other, best, strict=True)]
    return best[1:]


def _around(x: mx.array) -> list[mx.array]:
    """The 4-bit integers on either side of `x`."""
    return [mx.clip(mx.floor(x) + up, 0, 15) for up in (0, 1)]


def _sum(x: mx.array) -> mx.array:
    return x.sum(axis=-1, keepdims=True)


def _ratio(a: mx.array, b: mx.array) -> mx.array:
    return a / mx.where(b == 0, 1, b)


def _half(x: mx.array) -> mx.array:
    """Rounded as it will be stored, so that the codes make up for that rounding."""
    return x.astype(mx.float16).astype(mx.float32)


def _join(fields: mx.array, bits: int) -> mx.array:
    """The last axis as one uint32, with the first field lowest."""
    shifts = mx.arange(fields.shape[-1], dtype=mx.uint32) * bits
    return (fields.astype(mx.uint32) << shifts).sum(axis=-1)


def _blocks(*parts: mx.array) -> mx.array:
    """The parts' bytes side by side. The first has one row for each block."""
    return mx.concatenate([part.reshape(len(parts[0]), -1).view(mx.uint8) for part in parts], 1)


QUANTIZERS: dict[str, Quantizer] = {"Q8_0": q8_0, "Q2_K": q2_k, "IQ2_XXS": iq2_xxs}
