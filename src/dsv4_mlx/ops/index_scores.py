"""The indexer's scores: `sum over heads of weight * relu(query . key)`, scaled.

q        [batch, tokens, heads, width]   from `IndexQueries`
weights  [batch, tokens, heads]          float32; may be negative
keys     [batch, capacity, stored]
count    how many keys to score; a multiple of `KEY_BLOCK`, at most capacity
->       float32 [batch, tokens, count]; -inf where the key's group is not complete yet
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from .cursor import positions
from .examples import Draw, ragged_cursor
from .rows import RowFormat

_SIMDS = 4
KEY_BLOCK = 32 * _SIMDS
_TOKENS_PER_GROUP = 16
_REFERENCE_PRODUCTS = 1 << 25
"""The most per-head products that the reference holds at once."""


@dataclass(frozen=True)
class IndexScores(Op):
    keys: RowFormat
    heads: int
    ratio: int

    @property
    def scale(self) -> float:
        return float((self.keys.width * self.heads) ** -0.5)

    def reference(
        self, q: mx.array, weights: mx.array, keys: mx.array, cursor: mx.array, count: int
    ) -> mx.array:
        batch, tokens, heads, _ = q.shape
        columns = self.keys.unpack(keys[:, :count]).swapaxes(1, 2)
        block = max(1, _REFERENCE_PRODUCTS // (batch * heads * count))
        parts = []
        for start in range(0, tokens, block):
            part = q[:, start : start + block].astype(mx.float32)
            products = mx.unflatten(part.flatten(1, 2) @ columns, 1, (-1, heads))
            gains = weights[:, start : start + block, :, None]
            parts.append((mx.maximum(products, 0) * gains).sum(axis=2))
        visible = (positions(cursor, batch, 0, tokens)[..., None] + 1) // self.ratio
        scores = mx.concatenate(parts, axis=1) * self.scale
        return mx.where(mx.arange(count) < visible, scores, -mx.inf)

    def kernel(
        self,
        target: Target,
        q: mx.array,
        weights: mx.array,
        keys: mx.array,
        cursor: mx.array,
        count: int,
    ) -> mx.array:
        batch, tokens, heads, _ = q.shape
        if spare := -heads % 8:
            q = mx.pad(q, [(0, 0), (0, 0), (0, spare), (0, 0)])
            weights = mx.pad(weights, [(0, 0), (0, 0), (0, spare)])
        return target.launch(
            "index_scores",
            {"q": q, "weights": weights, "keys": keys, "cursor": cursor},
            {"scores": ((batch, tokens, count), mx.float32)},
            groups=(count // KEY_BLOCK, -(-tokens // _TOKENS_PER_GROUP), batch),
            simds=_SIMDS,
            template={
                "T": q.dtype,
                "HEADS": heads + spare,
                "RATIO": self.ratio,
                "TOKENS": _TOKENS_PER_GROUP,
            },
            defines={"ROWS": self.keys.kernel_type, "SCALE": self.scale},
        )[0]

    def unsupported(self) -> str | None:
        return None if self.keys.width == 128 else "index_head_dim must be 128"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape = Draw(), (size.batch, size.tokens, self.heads)
        count = (size.context + size.tokens) // self.ratio // KEY_BLOCK * KEY_BLOCK + KEY_BLOCK
        return (
            draw.normal(*shape, self.keys.width, dtype=self.keys.dtype),
            draw.normal(*shape),
            draw.rows(self.keys, size.batch, count + 3),
            ragged_cursor(size),
            count,
        )

    def observe(self, result: Any) -> list[mx.array]:
        hidden = result == -mx.inf
        return [mx.where(hidden, 0, result), hidden]
