"""The indexer's scores: `sum over heads of weight * relu(query . key)`, scaled.

q        [batch, tokens, heads, width]   from `IndexQueries`
weights  [batch, tokens, heads]          float32; may be negative
keys     [batch, capacity, stored]       quantised, one for each compressed KV row
count    how many keys to score; a multiple of `KEY_BLOCK`, at most capacity
blocks   [batch, tokens, n]              optional: score only these blocks; see `shortlist`
->       float32 [batch, tokens, count]; -inf where the key's group is not complete yet
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.op import Fusion, Run
from ..backend.targets import THREADGROUP_BYTES
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from .cursor import positions
from .examples import ragged_cursor, random_cos_sin
from .index_queries import IndexQueries
from .shortlist import rows_at
from .small_inputs import in_device_space

KEY_BLOCK = 128
"""Keys that one threadgroup scores."""
_REFERENCE_PRODUCTS = 1 << 25
"""The most per-head products that the reference holds at once."""


def whole_blocks(rows: int) -> int:
    """The least `count` that covers so many rows."""
    return max(-(-rows // KEY_BLOCK), 1) * KEY_BLOCK


@dataclass(frozen=True)
class IndexScores(Op):
    keys: RowFormat
    heads: int
    ratio: int
    block: int = 0
    """Keys in each of `blocks`, if they are given."""

    @property
    def scale(self) -> float:
        return float((self.keys.width * self.heads) ** -0.5)

    def reference(
        self,
        q: mx.array,
        weights: mx.array,
        keys: mx.array,
        cursor: mx.array,
        count: int,
        blocks: mx.array | None = None,
    ) -> mx.array:
        if blocks is None:
            return self._all(q, weights, keys, cursor, count)
        rows = rows_at(blocks, self.block, mx.arange(count)[None, None])
        scores = self._all(q, weights, keys, cursor, keys.shape[1])
        listed = (rows >= 0) & (rows < keys.shape[1])
        return mx.where(listed, mx.take_along_axis(scores, rows * listed, axis=-1), -mx.inf)

    def _all(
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
        blocks: mx.array | None = None,
    ) -> mx.array:
        if spare := -q.shape[2] % 8:
            q = mx.pad(q, [(0, 0), (0, 0), (0, spare), (0, 0)])
            weights = mx.pad(weights, [(0, 0), (0, 0), (0, spare)])
        inputs = {"q": q, "weights": weights, "keys": keys, "cursor": cursor}
        # Tokens can share decoded keys only if they score the same ones.
        sharing = target.tuning.index_tokens if blocks is None else 1
        if blocks is not None:
            inputs["blocks"] = in_device_space(blocks)
        return self.launch(target, inputs, count, sharing, target.tuning.index_tiles)

    def launch(
        self, target: Target, inputs: dict[str, mx.array], count: int, sharing: int, tiles: int
    ) -> mx.array:
        """With `cos_sin` among the inputs, q is as `IndexQueries` takes it."""
        batch, tokens, heads = inputs["weights"].shape
        listed = "(n < blocks_shape[2] ? blocks[(b * tokens + start) * blocks_shape[2] + n] : -1)"
        defines: dict[str, str | float] = {"ROWS": self.keys.kernel_type, "SCALE": self.scale}
        defines["LISTED(n)"] = listed if "blocks" in inputs else "n"
        if "cos_sin" in inputs:
            defines["RAW_QUERIES"] = ""
        return target.launch(
            "index_scores",
            inputs,
            {"scores": ((batch, tokens, count), mx.float32)},
            groups=(count // KEY_BLOCK, -(-tokens // sharing), batch),
            simds=KEY_BLOCK // (16 * tiles),
            template={
                "T": inputs["q"].dtype,
                "HEADS": heads,
                "RATIO": self.ratio,
                "TOKENS": sharing,
                "TILES": tiles,
                "BLOCK": self.block or 1,
            },
            defines=defines,
        )[0]

    def unsupported(self) -> str | None:
        return None if self.keys.width == 128 else "index_head_dim must be 128"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape = Draw(), (size.batch, size.tokens, self.heads)
        count = (size.context + size.tokens) // self.ratio // KEY_BLOCK * KEY_BLOCK + KEY_BLOCK
        q = draw.normal(*shape, self.keys.width, dtype=self.keys.dtype)
        args = q, draw.normal(*shape), draw.rows(self.keys, size.batch, count + 3)
        if not self.block:
            return *args, ragged_cursor(size), count
        among = count // self.block
        blocks = mx.sort(draw.choices(min(among // 2 + 1, 2048), among, *shape[:2]), axis=-1)
        blocks = mx.pad(blocks, [(0, 0), (0, 0), (0, 2)], constant_values=-1)
        return *args, ragged_cursor(size), whole_blocks(blocks.shape[-1] * self.block), blocks

    def observe(self, result: Any) -> list[mx.array]:
        hidden = result == -mx.inf
        return [mx.where(hidden, 0, result), hidden]


@dataclass(frozen=True)
class QueriesAndScores(Fusion):
    """`IndexQueries` and `IndexScores` for one token, in one launch and with the same bits.

    It takes `cos_sin` before the arguments of `IndexScores`, whose q is not yet rotated.
    """

    scores: IndexScores

    def apart(self, run: Run, *args: Any) -> mx.array:
        cos_sin, q, *rest = args
        queries = IndexQueries(self.scores.keys, self.scores.heads)
        return run(self.scores, run(queries, q, cos_sin), *rest)

    def kernel(self, target: Target, *args: Any) -> mx.array:
        *arrays, count = args
        inputs = dict(zip(("cos_sin", "q", "weights", "keys", "cursor"), arrays, strict=True))
        # One tile each leaves the most SIMD groups to share the queries' work.
        return self.scores.launch(target, inputs, count, sharing=1, tiles=1)

    def unsupported(self) -> str | None:
        heads, keys = self.scores.heads, self.scores.keys
        if self.scores.block:
            return "it scores only some blocks"
        if heads % 8 or heads * keys.width * keys.dtype.size > THREADGROUP_BYTES:
            return "the queries do not fill whole tiles, or do not fit in threadgroup memory"
        return self.scores.unsupported()

    def example(self, size: Size) -> tuple[Any, ...]:
        q, *rest = self.scores.example(size._replace(batch=1, tokens=1))
        return random_cos_sin(Draw(), 1, 1), q.flatten(2), *rest

    def observe(self, result: Any) -> list[mx.array]:
        return self.scores.observe(result)
