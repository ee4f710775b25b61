"""The indexer's queries: turned, then rounded as its keys are.

q      [batch, tokens, heads * width]  the output of `indexer.wq_b`
turns  [batch, tokens, 64]
->     [batch, tokens, heads, width]   in the type of q; FP4 values are exact in bfloat16
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from .examples import Draw
from .rope import rotate
from .rows import RowFormat

_SIMDS = 4


@dataclass(frozen=True)
class IndexQueries(Op):
    keys: RowFormat
    heads: int

    def reference(self, q: mx.array, turns: mx.array) -> mx.array:
        heads = q.reshape(*q.shape[:2], self.heads, -1).astype(mx.float32)
        turned = self.keys.basis(rotate(heads, turns[:, :, None]))
        return self.keys.unpack(self.keys.pack(turned)).astype(q.dtype)

    def kernel(self, target: Target, q: mx.array, turns: mx.array) -> mx.array:
        (batch, tokens, _), heads = q.shape, self.heads
        return target.launch(
            "index_queries",
            {"q": q, "turns": turns},
            {"out": ((batch, tokens, heads, self.keys.width), q.dtype)},
            groups=(batch * tokens, -(-heads // (2 * _SIMDS)), 1),
            simds=_SIMDS,
            template={"T": q.dtype, "HEADS": heads},
            defines={"ROWS": self.keys.kernel_type},
        )[0]

    def unsupported(self) -> str | None:
        return None if self.keys.width == 128 else "index_head_dim must be 128"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape = Draw(), (size.batch, size.tokens)
        q = draw.normal(*shape, self.heads * self.keys.width, dtype=self.keys.dtype)
        return q, draw.turns(*shape)
