"""Exact top-k indices of the indexer's scores.

    scores  float32 [batch, tokens, count]   -inf is never chosen; count is a multiple of 4
    ->      int32 [batch, tokens, k]         ascending indices, padded with -1

Of equal scores the lower index wins, so the result does not depend on how a prompt is chunked.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.op import CHECK_SIZE
from ..backend.targets import SIMD
from ..formats.draw import Draw

_SIMDS = 16
_PER_THREAD = 32
SEGMENT = _SIMDS * SIMD * _PER_THREAD
"""Scores that one threadgroup ranks in its registers. Of more, each segment's top-k go on to
another round."""


@dataclass(frozen=True)
class TopK(Op):
    k: int

    def reference(self, scores: mx.array) -> mx.array:
        scores, count = mx.stop_gradient(scores), scores.shape[-1]
        best = mx.argsort(0.0 - scores, axis=-1)[..., : self.k].astype(mx.int32)
        seen = mx.take_along_axis(scores, best, axis=-1) > -mx.inf
        ordered = mx.sort(mx.where(seen, best, count), axis=-1)
        indices = mx.where(ordered < count, ordered, -1)
        return mx.pad(
            indices, [(0, 0), (0, 0), (0, self.k - indices.shape[-1])], constant_values=-1
        )

    def kernel(self, target: Target, scores: mx.array) -> mx.array:
        batch, tokens, _ = scores.shape
        # Between rounds, lists are padded so that four scores can be loaded at once.
        padded = -(-self.k // 4) * 4
        while True:
            segments = -(-scores.shape[-1] // SEGMENT)
            last = segments == 1
            # Any other round gives the bits of each segment's best scores, then their indices.
            shape = (batch, tokens, self.k) if last else (2 * batch, tokens, segments * padded)
            (out,) = target.launch(
                "top_k",
                {"scores": scores},
                {"out": (shape, mx.int32)},
                groups=(batch * tokens, segments, 1),
                simds=_SIMDS,
                template={"K": self.k, "PADDED": padded, "PER_THREAD": _PER_THREAD},
            )
            if last:
                return out
            scores = out.view(mx.float32)

    def unsupported(self) -> str | None:
        return None if self.k <= SEGMENT // 4 else f"index_topk is over {SEGMENT // 4}"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, count = Draw(), max(size.context // 16 * 4, self.k // 2 * 4 + 12)
        if size == CHECK_SIZE:
            # Two rounds take every branch of the kernel.
            count = SEGMENT + 12
        shape = (size.batch, size.tokens, count)
        tied = mx.round(draw.normal(*shape) * 64) / 64
        visible = mx.maximum(mx.array(count) >> mx.arange(size.tokens) % 12, 1)[:, None] - 1
        return (mx.where(mx.arange(count) < visible, tied, -mx.inf),)

    def error(self, got: Any, want: Any) -> float:
        return 0.0 if mx.array_equal(got, want) else math.inf
