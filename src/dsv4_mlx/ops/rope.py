"""RoPE on the last 64 channels of a head, with YaRN scaling, and the RMSNorm that precedes it."""

from __future__ import annotations

import math
from functools import cache

import mlx.core as mx
import numpy as np

from ..config import ROPE_DIMS, Rope

_PAIRS = ROPE_DIMS // 2


@cache
def _frequencies(rope: Rope) -> mx.array:
    pair = np.arange(_PAIRS)
    frequencies = rope.base ** (-pair / _PAIRS)
    if yarn := rope.yarn:

        def pair_with(rotations: float) -> float:
            wavelength = yarn.original_max_position_embeddings / rotations
            return _PAIRS * math.log(wavelength / math.tau) / math.log(rope.base)

        low = max(math.floor(pair_with(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_with(yarn.beta_slow)), ROPE_DIMS - 1)
        stretched = np.clip((pair - low) / max(high - low, 1e-3), 0, 1)
        frequencies = frequencies * (1 - stretched + stretched / yarn.factor)
    return mx.array(frequencies.astype(np.float32))


def cos_sin_at(rope: Rope, positions: mx.array) -> mx.array:
    """float32 `[..., 64]`: the cosine, then the sine, of each pair's angle at each position."""
    angles = positions[..., None].astype(mx.float32) * _frequencies(rope)
    return mx.stack([mx.cos(angles), mx.sin(angles)], axis=-1).flatten(-2)


def rotate(x: mx.array, cos_sin: mx.array, *, inverse: bool = False) -> mx.array:
    """Apply RoPE to the last 64 channels of `x`, in adjacent pairs (MLX's `traditional`)."""
    pairs = mx.unflatten(x[..., -ROPE_DIMS:], -1, (_PAIRS, 2))
    cos_sin = mx.unflatten(cos_sin, -1, (_PAIRS, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    cos, sin = cos_sin[..., 0], -cos_sin[..., 1] if inverse else cos_sin[..., 1]
    rotated = mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).flatten(-2)
    return mx.concatenate([x[..., :-ROPE_DIMS], rotated], axis=-1)


def rms(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    """RMSNorm in float32."""
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps)
