"""The indexer's queries: RoPE, then the same Hadamard transform and FP4 rounding as its keys get.

q        [batch, tokens, heads * width]  the output of `indexer.wq_b`
cos_sin  [batch, tokens, 64]             the RoPE table at each token
->       [batch, tokens, heads, width]   in the type of q; FP4 values are exact in bfloat16
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from .examples import random_cos_sin
from .rope import rotate

_SIMDS = 4


@dataclass(frozen=True)
class IndexQueries(Op):
    keys: RowFormat
    heads: int

    def reference(self, q: mx.array, cos_sin: mx.array) -> mx.array:
        heads = q.reshape(*q.shape[:2], self.heads, -1).astype(mx.float32)
        rotated = self.keys.basis(rotate(heads, cos_sin[:, :, None]))
        return self.keys.unpack(self.keys.pack(rotated)).astype(q.dtype)

    def kernel(self, target: Target, q: mx.array, cos_sin: mx.array) -> mx.array:
        (batch, tokens, _), heads = q.shape, self.heads
        return target.launch(
            "index_queries",
            {"q": q, "cos_sin": cos_sin},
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
        return q, random_cos_sin(draw, *shape)
