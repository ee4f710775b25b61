"""`FewExperts` in two steps, for a streamed model, so that the GPU works while misses are read.

`EarlyExperts` runs w1, w3 and the SwiGLU of the shared expert and of the routed ones that are in
memory. `LateExperts` does so for the rest, then w2 for all. Together they give the same bits.

slots    int32 [at least 8]: where each expert is in the stacks, or -1 if it is not in memory yet
found    int32 [..., used]: the slots of `chosen`, as `EarlyExperts` saw them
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
from .small_inputs import DEVICE_FROM

_LOOKUP = {"PLACE(expert)": "slots[expert]"}


@dataclass(frozen=True)
class EarlyExperts(FewExperts):
    """It takes `slots` after the arguments of `FewExperts`, and gives `early` and `found`."""

    def reference(self, *args: Any) -> Any:
        x, chosen, *rest, slots = args
        found = slots[chosen]
        return mx.where(_is_early(found), _hidden(self, x, mx.maximum(found, 0), *rest), 0), found

    def kernel(self, target: Target, *args: Any) -> Any:
        x, chosen, weights, routed, shared, slots = args
        skipping = {"SKIPPED": "pair >= 0 && slots[chosen[pair]] < 0", "INSTEAD": "0.0f"}
        choice = Joined(
            {"chosen": chosen, "weights": weights, "slots": slots},
            {"found": (chosen.shape, mx.int32)},
            defines={**_LOOKUP, **skipping, "FINDS": ""},
        )
        return tuple(self.launch_up(target, x, routed, shared, choice))

    def example(self, size: Size, experts: int = 3) -> tuple[Any, ...]:
        return *super().example(size, experts), _every_other(_slots_for(experts))


@dataclass(frozen=True)
class LateExperts(FewExperts):
    """It takes `slots`, `early` and `found` after the arguments of `FewExperts`, and gives its
    result. By then every chosen expert must have a slot.
    """

    def reference(self, *args: Any) -> mx.array:
        x, chosen, weights, routed, shared, slots, early, found = args
        places = slots[chosen]
        hidden = _hidden(self, x, places, weights, routed, shared)
        hidden = mx.where(_is_early(found), early, hidden)
        each = exact_product(hidden[:, :-1].flatten(0, 1), routed[2], places.flatten())
        total = each.reshape(-1, self.used, self.width).sum(axis=1)
        return (total + exact_product(hidden[:, -1], shared[2])).reshape(x.shape).astype(self.dtype)

    def kernel(self, target: Target, *args: Any) -> mx.array:
        x, chosen, weights, routed, shared, slots, early, found = args
        skipping = {"SKIPPED": "pair < 0 || found[pair] >= 0", "INSTEAD": "float(early[at])"}
        choice = Joined(
            {"chosen": chosen, "weights": weights, "slots": slots, "found": found, "early": early},
            defines=_LOOKUP | skipping,
        )
        (hidden,) = self.launch_up(target, x, routed, shared, choice)
        lookup = Joined({"slots": slots}, defines=_LOOKUP)
        return self.launch_down(target, hidden, chosen, routed, shared, x.shape, lookup)

    def example(self, size: Size, experts: int = 3) -> tuple[Any, ...]:
        x, chosen, weights, *matrices = args = super().example(size, experts)
        slots = _slots_for(experts)
        # Other weights, so that a kernel which computed these rows again would be caught.
        early = _hidden(self, x, slots[chosen], -weights, *matrices)
        return *args, slots, early, _every_other(slots)[chosen]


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


def _slots_for(experts: int) -> mx.array:
    return (mx.arange(max(experts, DEVICE_FROM)) + 1) % experts


def _every_other(slots: mx.array) -> mx.array:
    return mx.where(slots % 2, -1, slots)
