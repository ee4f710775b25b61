"""The experts of a few tokens, routed and shared, in two launches.

x        [..., width]
chosen   int32 [..., used], and weights float32 [..., used]
routed   w1, w3 and w2, stacked over experts; w1 and w3 share a format
shared   w1, w3 and w2 of the shared expert, likewise
->       [..., width]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from .matvec import ROW_BLOCK, bind_codebooks, ragged_columns
from .products import exact_product

_SIMDS = 8
_MAX_INPUT = 28 << 10
"""Bytes of a token that fit in threadgroup memory beside a codebook."""


def swiglu(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """In float32. The gate is clamped from above only; a limit of 0 means none."""
    gate, up = gate.astype(mx.float32), up.astype(mx.float32)
    if limit:
        gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
    return gate * mx.sigmoid(gate) * up


@dataclass(frozen=True)
class FewExperts(Op):
    up: tuple[WeightFormat, WeightFormat]
    """The routed and the shared format of w1 and w3."""
    down: tuple[WeightFormat, WeightFormat]
    dtype: mx.Dtype
    width: int
    inner: int
    used: int
    limit: float
    tokens: int

    def reference(
        self,
        x: mx.array,
        chosen: mx.array,
        weights: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
    ) -> mx.array:
        def expert(x: mx.array, w: Sequence[Matrix], ids: mx.array | None, gain: Any) -> mx.array:
            hidden = swiglu(exact_product(x, w[0], ids), exact_product(x, w[1], ids), self.limit)
            return exact_product(gain * hidden, w[2], ids)

        pairs = mx.repeat(x.reshape(-1, self.width), self.used, axis=0)
        each = expert(pairs, routed, chosen.flatten(), weights.reshape(-1, 1))
        total = each.reshape(*chosen.shape, -1).sum(axis=-2)
        return (total + expert(x, shared, None, 1)).astype(self.dtype)

    def kernel(
        self,
        target: Target,
        x: mx.array,
        chosen: mx.array,
        weights: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
    ) -> mx.array:
        sizes: dict[str, Any] = {"WIDTH": self.width, "INNER": self.inner, "USED": self.used}
        sizes |= {"T": self.dtype, "TOKENS": self.tokens}
        sizes["TILED"] = self.tokens >= target.tuning.tiled_from
        inputs, defines, table = _bind(self.up, routed[:2], shared[:2])
        (hidden,) = target.launch(
            "experts_up",
            inputs | {"x": x, "chosen": chosen, "weights": weights},
            {"hidden": ((self.tokens, self.used + 1, self.inner), self.dtype)},
            groups=(self.inner // ROW_BLOCK, self.tokens * self.used + 1, 1),
            simds=_SIMDS,
            template=sizes | {"TABLE": table},
            defines=defines | {"LIMIT": self.limit or "INFINITY"},
            resident=4,
        )
        inputs, defines, table = _bind(self.down, routed[2:], shared[2:])
        return target.launch(
            "experts_down",
            inputs | {"x": hidden, "chosen": chosen},
            {"out": (x.shape, self.dtype)},
            groups=(self.width // ROW_BLOCK, 1, 1),
            simds=_SIMDS,
            template=sizes | {"TABLE": table},
            defines=defines,
            resident=min(-(-self.width // (ROW_BLOCK * target.tuning.cores)), 4),
        )[0]

    def unsupported(self) -> str | None:
        if self.width * self.dtype.size > _MAX_INPUT:
            return f"hidden_size is over {_MAX_INPUT // self.dtype.size}"
        return ragged_columns(self.width, self.inner)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, tokens, experts = Draw(), self.tokens, 3
        shapes = [(self.inner, self.width)] * 2 + [(self.width, self.inner)]
        routed, shared = (
            [
                random_matrix(formats[kind], draw, *stack, *shape)
                for formats, shape in zip((self.up, self.up, self.down), shapes, strict=True)
            ]
            for kind, stack in enumerate([(experts,), ()])
        )
        x = draw.normal(tokens, self.width, dtype=self.dtype, std=5)
        chosen = draw.integers(0, experts, tokens, self.used)
        return x, chosen, draw.normal(tokens, self.used), routed, shared


def _bind(
    formats: tuple[WeightFormat, WeightFormat], routed: Sequence[Matrix], shared: Sequence[Matrix]
) -> tuple[dict[str, mx.array], dict[str, str | float], int]:
    inputs, books, table = bind_codebooks(*formats)
    defines: dict[str, str | float] = {}
    for kind, format, book, matrices in zip(
        ("ROUTED", "SHARED"), formats, books, (routed, shared), strict=True
    ):
        defines |= {kind: format.kernel_type, f"{kind}_CODEBOOK": book}
        for n, matrix in enumerate(matrices):
            planes, defines[f"{kind}_PLANES_{n}"] = matrix.bind(f"{kind.lower()}{n}")
            inputs |= planes
    return inputs, defines, table
