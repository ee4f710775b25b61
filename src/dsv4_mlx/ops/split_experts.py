"""`FewExperts` in two steps, for a streamed model, so that the GPU works while misses are read.

`EarlyExperts` runs w1, w3 and the SwiGLU of the shared expert and of the routed ones that are in
memory. `LateExperts` does so for the rest, then w2 for all. Together they give the same bits.

found    int32 [..., used]: as `chosen`, but -1 for an expert that is not in memory yet
         An expert is there for all the tokens that chose it, or for none
early    [tokens, used + 1, inner]: a row for each expert, the shared one last; 0 if not found
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Size, Target
from ..formats.matrix import Matrix
from .few_experts import FewExperts, swiglu
from .joined import Joined
from .products import exact_product


@dataclass(frozen=True)
class EarlyExperts(FewExperts):
    """It takes `found` in the place of `chosen`, and gives `early`."""

    def reference(self, x: mx.array, found: mx.array, *rest: Any) -> mx.array:
        hidden = _hidden(self, x, mx.maximum(found, 0), *rest)
        return mx.where(_is_early(found), hidden, 0)

    def kernel(self, target: Target, *args: Any) -> mx.array:
        x, found, weights, routed, shared = args
        choice = Joined(
            {"chosen": found, "weights": weights},
            defines={"SKIPPED": "pair >= 0 && chosen[pair] < 0", "INSTEAD": 0.0},
        )
        return self.launch_up(target, x, routed, shared, choice)[0]

    def example(self, size: Size, experts: int = 3) -> tuple[Any, ...]:
        x, chosen, *rest = super().example(size, experts)
        return x, _every_other(chosen), *rest


@dataclass(frozen=True)
class LateExperts(FewExperts):
    """It takes `found` and `early` after the arguments of `FewExperts`, and gives its result."""

    def reference(self, *args: Any) -> mx.array:
        x, chosen, weights, routed, shared, found, early = args
        hidden = _hidden(self, x, chosen, weights, routed, shared)
        hidden = mx.where(_is_early(found), early, hidden)
        each = exact_product(hidden[:, :-1].flatten(0, 1), routed[2], chosen.flatten())
        total = each.reshape(-1, self.used, self.width).sum(axis=1)
        return (total + exact_product(hidden[:, -1], shared[2])).reshape(x.shape).astype(self.dtype)

    def kernel(self, target: Target, *args: Any) -> mx.array:
        x, chosen, weights, routed, shared, found, early = args
        choice = Joined(
            {"chosen": chosen, "weights": weights, "found": found, "early": early},
            defines={"SKIPPED": "pair < 0 || found[pair] >= 0", "INSTEAD": "float(early[at])"},
        )
        (hidden,) = self.launch_up(target, x, routed, shared, choice)
        return self.launch_down(target, hidden, chosen, routed, shared, x.shape)

    def example(self, size: Size, experts: int = 3) -> tuple[Any, ...]:
        x, chosen, weights, *matrices = args = super().example(size, experts)
        # Other weights, so that a kernel which computed these rows again would be caught.
        return *args, _every_other(chosen), _hidden(self, x, chosen, -weights, *matrices)


def _hidden(
    op: FewExperts,
    x: mx.array,
    chosen: mx.array,
    weights: mx.array,
    routed: Sequence[Matrix],
    shared: Sequence[Matrix],
) -> mx.array:
    def gated(x: mx.array, w: Sequence[Matrix], ids: mx.array | None) -> mx.array:
        return swiglu(exact_product(x, w[0], ids), exact_product(x, w[1], ids), op.limit)

    x = x.reshape(-1, op.width)
    each = weights.reshape(-1, 1) * gated(mx.repeat(x, op.used, axis=0), routed, chosen.flatten())
    rows = [each.reshape(-1, op.used, op.inner), gated(x, shared, None)[:, None]]
    return mx.concatenate(rows, axis=1).astype(op.dtype)


def _is_early(found: mx.array) -> mx.array:
    """`[tokens, used + 1, 1]`."""
    return mx.pad(found.reshape(-1, found.shape[-1]), [(0, 0), (0, 1)])[..., None] >= 0


def _every_other(chosen: mx.array) -> mx.array:
    return mx.where(chosen % 2, -1, chosen)
