"""RMSNorm, RoPE and quantisation of V4.1's compressed KV rows and of its indexer's keys.

x        [batch, groups, width]
norm     [width]               float32: the RMSNorm weight
cos_sin  [batch, groups, 64]   the RoPE table at each group's first position
->       [batch, groups, stored]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from .examples import random_cos_sin
from .rope import rms, rotate

_SIMDS = 4


@dataclass(frozen=True)
class PackRows(Op):
    rows: RowFormat
    eps: float

    def reference(self, x: mx.array, norm: mx.array, cos_sin: mx.array) -> mx.array:
        return self.rows.pack(rotate(rms(x, norm, self.eps), cos_sin))

    def kernel(self, target: Target, x: mx.array, norm: mx.array, cos_sin: mx.array) -> mx.array:
        (batch, groups, _), (length, dtype) = x.shape, self.rows.stored
        return target.launch(
            "pack",
            {"x": x, "norm": norm, "cos_sin": cos_sin},
            {"rows": ((batch, groups, length), dtype)},
            groups=(-(-batch * groups // _SIMDS), 1, 1),
            simds=_SIMDS,
            template={"T": self.rows.dtype},
            defines={"ROWS": self.rows.kernel_type, "NORM_EPS": self.eps},
        )[0]

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape, width = Draw(), (size.batch, size.tokens), self.rows.width
        x = draw.normal(*shape, width, dtype=self.rows.dtype)
        return x, draw.gains(width), random_cos_sin(draw, *shape)

    def observe(self, result: Any) -> list[mx.array]:
        return [self.rows.unpack(result)]

    @property
    def tolerance(self) -> float:
        return self.rows.tolerance
