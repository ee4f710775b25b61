"""`HyperMix` for one token, with the router's product with the input that it makes.

It takes the router's weight [experts, width] before the arguments of `HyperMix`, and gives the
float32 logits [1, 1, experts] after that op's results.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Size, Target
from ..backend.op import Fusion, Run
from ..formats.draw import Draw
from ..formats.matrix import KERNEL_TYPES
from .hyper_mix import HyperMix
from .joined import Joined

_ROWS = 8
"""Of the router's weight, for each threadgroup."""


@dataclass(frozen=True)
class HyperMixAndRouter(Fusion):
    mix: HyperMix
    experts: int
    weight_dtype: mx.Dtype

    def apart(self, run: Run, *args: Any) -> tuple[mx.array, ...]:
        weight, *rest = args
        values, x, mix = run(self.mix, *rest)
        return values, x, mix, x.astype(mx.float32) @ weight.astype(mx.float32).T

    def kernel(self, target: Target, *args: Any) -> tuple[mx.array, ...]:
        weight, streams, fn, base, scale, norm = args
        router = Joined(
            {"router": weight},
            {"logits": ((1, 1, self.experts), mx.float32)},
            defines={
                "ROUTER": KERNEL_TYPES[self.weight_dtype],
                "ROUTER_ROWS": str(_ROWS),
                "EXPERTS": str(self.experts),
            },
        )
        groups = -(-self.experts // _ROWS)
        return self.mix.kernel(target, streams, fn, base, scale, norm, router, groups)

    def unsupported(self) -> str | None:
        return self.mix.unsupported()

    def example(self, size: Size) -> tuple[Any, ...]:
        weight = Draw().normal(self.experts, self.mix.width, dtype=self.weight_dtype)
        return weight, *self.mix.example(size._replace(batch=1, tokens=1))
