"""The sliding window: each token's row is normed, turned, rounded and put in the ring.

kv      [batch, tokens, width]   the output of `wkv`
norm    [width]                  float32
turns   [batch, tokens, 64]
ring    [batch, slots, stored]   the rows before this chunk
->      this chunk's rows [batch, tokens, stored], and the ring after it
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from .cursor import advance
from .examples import Draw, ragged_cursor
from .rope import rms, rotate
from .rows import RowFormat

_SIMDS = 4


@dataclass(frozen=True)
class WindowRows(Op):
    rows: RowFormat
    slots: int
    eps: float

    def reference(
        self, kv: mx.array, norm: mx.array, turns: mx.array, ring: mx.array, cursor: mx.array
    ) -> tuple[mx.array, mx.array]:
        fresh = self.rows.pack(rotate(rms(kv, norm, self.eps), turns))
        return fresh, advance(ring, fresh, cursor)

    def kernel(
        self,
        target: Target,
        kv: mx.array,
        norm: mx.array,
        turns: mx.array,
        ring: mx.array,
        cursor: mx.array,
    ) -> list[mx.array]:
        batch, tokens, _ = kv.shape
        return target.launch(
            "window",
            {"kv": kv, "norm": norm, "turns": turns, "ring": ring, "cursor": cursor},
            {
                "fresh": ((batch, tokens, ring.shape[2]), ring.dtype),
                "next_ring": (ring.shape, ring.dtype),
            },
            groups=(-(-(tokens + self.slots) // _SIMDS), batch, 1),
            simds=_SIMDS,
            template={"T": self.rows.dtype, "SLOTS": self.slots},
            defines={"ROWS": self.rows.kernel_type, "NORM_EPS": self.eps},
        )

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, width = Draw(), self.rows.width
        return (
            draw.normal(size.batch, size.tokens, width, dtype=self.rows.dtype),
            draw.gains(width),
            draw.turns(size.batch, size.tokens),
            draw.rows(self.rows, size.batch, self.slots),
            ragged_cursor(size),
        )

    def observe(self, result: Any) -> list[mx.array]:
        return [self.rows.unpack(rows) for rows in result]
