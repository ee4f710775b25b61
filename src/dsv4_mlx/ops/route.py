"""The MoE router: each token's top-k experts, and their weights.

A score is `sqrt(softplus(logit))`. The weights are the chosen experts' scores, normalised to sum to
`scale`. A `hashed` layer looks its experts up by token id instead of ranking them.

    logits  float32 [..., experts]
    guide   float32 [experts] or, if `varied`, [..., experts]: a bias that affects only the ranking.
            If `hashed`, the lookup table: int32 [vocabulary, used]
    ids     [...], the token ids
    ->      expert indices int32 [..., used] and weights float32 [..., used]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from .joined import Joined
from .small_inputs import DEVICE_FROM, in_device_space


@dataclass(frozen=True)
class Route(Op):
    experts: int
    used: int
    hashed: bool
    scale: float
    few: bool
    """Whether it is `hashed` and there are under 8 token ids; see `small_inputs`."""
    varied: bool = False
    """Whether each token has its own bias, as in a V4.1 prompt with images."""

    def reference(
        self, logits: mx.array, guide: mx.array, ids: mx.array
    ) -> tuple[mx.array, mx.array]:
        if self.hashed:
            chosen = guide[ids]
        else:
            ranked = mx.argsort(mx.stop_gradient(-(_scores(logits) + guide)), axis=-1)
            chosen = ranked[..., : self.used].astype(mx.int32)
        chosen = mx.stop_gradient(chosen)
        return chosen, self.weigh(logits, chosen)

    def weigh(self, logits: mx.array, chosen: mx.array) -> mx.array:
        """The weights of these experts, however they were chosen."""
        weights = mx.take_along_axis(_scores(logits), chosen, axis=-1)
        return self.scale * weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)

    def kernel(
        self, target: Target, logits: mx.array, guide: mx.array, ids: mx.array
    ) -> list[mx.array]:
        shape, choice = (*ids.shape, self.used), self.joined(logits, guide, ids)
        return target.launch(
            "route",
            choice.inputs,
            {"chosen": (shape, mx.int32), "weights": (shape, mx.float32)},
            groups=(ids.size, 1, 1),
            simds=min(-(-self.experts // 32), 8),
            template=choice.template,
            defines=choice.defines,
        )

    def joined(self, logits: mx.array, guide: mx.array, ids: mx.array) -> Joined:
        """What a kernel needs in order to choose for `token`."""
        if self.hashed:
            inputs = {"guide": guide, "ids": ids}
            start = "guide + dsv4::hashed_row(int(ids[token]), guide_shape[0], USED)"
        else:
            inputs = {"guide": in_device_space(guide)}
            start = "guide + token * EXPERTS" if self.varied else "guide"
        return Joined(
            inputs | {"logits": in_device_space(logits)},
            template={"EXPERTS": self.experts, "USED": self.used, "HASHED": self.hashed},
            defines={"SCALE": self.scale, "GUIDE": start},
        )

    def unsupported(self) -> str | None:
        return None if self.used <= 32 else "num_experts_per_tok is over 32"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, tokens = Draw(), 1 if self.few else max(size.batch * size.tokens, DEVICE_FROM)
        table = draw.choices(self.used, self.experts, 50)
        guide = (
            table if self.hashed else draw.normal(*[tokens] * self.varied, self.experts, std=0.2)
        )
        return draw.normal(tokens, self.experts, std=3), guide, draw.integers(0, 50, tokens)

    def observe(self, result: Any) -> list[mx.array]:
        # Near-equal scores may swap places without changing the result.
        chosen, weights = result
        spread = mx.zeros((*chosen.shape[:-1], self.experts))
        return [mx.put_along_axis(spread, chosen, weights, axis=-1)]


def _scores(logits: mx.array) -> mx.array:
    return mx.sqrt(mx.logaddexp(logits, 0))
