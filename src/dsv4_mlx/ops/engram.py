"""Engram's gate: adds an n-gram embedding to each residual stream, as far as it suits that stream.

The gate is the sigmoid of the signed square root of a scaled dot product: of the stream and its
key, each after RMSNorm.

    values              [batch, tokens, copies, width]          the residual streams
    kv                  [batch, tokens, (copies + 1) * width]   a key for each, then the value
    q_weight, k_weight  [copies, width]                         float32: the RMSNorm weights
    visual              [batch, tokens] or None                 image tokens, which get nothing
    ->                  the new streams, and the float32 gates [batch, tokens, copies]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from .rope import rms

_LEAST = 1e-6
"""Keeps the square root's slope finite."""


@dataclass(frozen=True)
class EngramGate(Op):
    dtype: mx.Dtype
    copies: int
    width: int
    eps: float

    def reference(
        self,
        values: mx.array,
        kv: mx.array,
        q_weight: mx.array,
        k_weight: mx.array,
        visual: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        keys, value = mx.split(mx.unflatten(kv, -1, (-1, self.width)), [self.copies], axis=2)
        products = rms(values, None, self.eps) * q_weight * k_weight * rms(keys, None, self.eps)
        agreement = products.sum(axis=-1) * self.width**-0.5
        root = mx.sqrt(mx.maximum(mx.abs(agreement), _LEAST))
        gates = mx.sigmoid(mx.where(agreement < 0, -root, root))
        added = (values + gates[..., None] * value).astype(self.dtype)
        return _except_images(visual, values, added, gates)

    def kernel(
        self,
        target: Target,
        values: mx.array,
        kv: mx.array,
        q_weight: mx.array,
        k_weight: mx.array,
        visual: mx.array | None,
    ) -> tuple[mx.array, mx.array]:
        batch, tokens = values.shape[:2]
        added, gates = target.launch(
            "engram",
            {"values": values, "kv": kv, "q_weight": q_weight, "k_weight": k_weight},
            {"added": (values.shape, self.dtype), "gates": (values.shape[:3], mx.float32)},
            groups=(batch * tokens, self.copies, 1),
            simds=8,
            template={"T": self.dtype, "COPIES": self.copies, "WIDTH": self.width},
            defines={"NORM_EPS": self.eps, "LEAST": _LEAST},
        )
        return _except_images(visual, values, added, gates)

    def unsupported(self) -> str | None:
        return "hidden_size must be a multiple of 8" if self.width % 8 else None

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape = Draw(), (size.batch, size.tokens)
        return (
            draw.normal(*shape, self.copies, self.width, dtype=self.dtype),
            draw.normal(*shape, (self.copies + 1) * self.width, dtype=self.dtype, std=2.0),
            *(1 + draw.normal(self.copies, self.width, std=0.4) for _ in "qk"),
            draw.normal(*shape) > 1,
        )


def _except_images(
    visual: mx.array | None, values: mx.array, added: mx.array, gates: mx.array
) -> tuple[mx.array, mx.array]:
    if visual is None:
        return added, gates
    return mx.where(visual[..., None, None], values, added), mx.where(visual[..., None], 0, gates)
