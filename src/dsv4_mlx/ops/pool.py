"""V4.1's compressor: a softmax over the gates pools each group of tokens, channel by channel.

    values, gates  [batch, tokens, width]     float32
    numbers        [batch, groups]            consecutive, from the group that holds the offset
    ring           [batch, slots, 2, width]   the values and gates before this chunk
    ->             [batch, groups, width] in the activations' type, and the ring after this chunk

Unlike V4's it stops before the RMSNorm, because the indexer's key is made from the same values.
Only the shape of `numbers` is used: the cursor gives the rest.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Size, Target
from .compress import Pooling
from .cursor import advance


@dataclass(frozen=True)
class Pool(Pooling):
    def reference(
        self, values: mx.array, gates: mx.array, numbers: mx.array, ring: mx.array, cursor: mx.array
    ) -> tuple[mx.array, mx.array]:
        new, pooled = mx.stack([values, gates], axis=2), values[:, :0]
        if self.closes:
            weights, terms = self.pooling(new, mx.array(0), ring, cursor, numbers.shape[1])
            pooled = (weights * terms).sum(axis=2)
        return pooled.astype(self.rows.dtype), advance(ring, new, cursor)

    def kernel(
        self,
        target: Target,
        values: mx.array,
        gates: mx.array,
        numbers: mx.array,
        ring: mx.array,
        cursor: mx.array,
    ) -> tuple[mx.array, mx.array]:
        (batch, groups), width, dtype = numbers.shape, self.rows.width, self.rows.dtype
        inputs = {"values": values, "gates": gates, "ring": ring, "cursor": cursor}
        if not self.closes:
            return mx.zeros((batch, 0, width), dtype), self.wait(target, inputs)
        pooled, ring = target.launch(
            "pool",
            inputs,
            {"pooled": ((batch, groups, width), dtype), "next_ring": (ring.shape, ring.dtype)},
            groups=(groups + ring.shape[1], batch, 1),
            simds=1,
            template={"T": dtype, "WIDTH": width, "RATIO": self.ratio, "SLOTS": ring.shape[1]},
        )
        return pooled, ring

    def example(self, size: Size) -> tuple[Any, ...]:
        values, gates, ring, cursor, groups = self.example_inputs(size)
        numbers = cursor[: size.batch, :1] // self.ratio + mx.arange(groups, dtype=mx.int32)
        return values, gates, numbers, ring, cursor
