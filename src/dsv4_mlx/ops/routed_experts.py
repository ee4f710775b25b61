"""`Route` and `FewExperts` for one token, without a launch between the logits and the experts.

It takes the arguments of `Route`, then x and the matrices of `FewExperts`, and gives the same bits
as the two.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Size, Target
from ..backend.op import Fusion, Run
from ..formats.draw import Draw
from . import stacks
from .few_experts import FewExperts
from .route import Route


@dataclass(frozen=True)
class RoutedExperts(Fusion):
    route: Route
    experts: FewExperts

    def apart(self, run: Run, *args: Any) -> mx.array:
        *routing, x, routed, shared = args
        return run(self.experts, x, *run(self.route, *routing), routed, shared)

    def kernel(self, target: Target, *args: Any) -> mx.array:
        *routing, x, routed, shared = args
        outputs = {"chosen": ((self.route.used,), mx.int32)}
        choice = self.route.joined(*routing)._replace(outputs=outputs)
        hidden, chosen = self.experts.launch_up(target, x, routed, shared, choice)
        return self.experts.launch_down(target, hidden, chosen, routed, shared, x.shape)

    def unsupported(self) -> str | None:
        # Beside the token, each expert's score and rank, and the choice.
        needed = self.experts.width * self.experts.dtype.size + 8 * self.route.experts + 16
        if needed > self.experts.token_bytes:
            return "the token and the experts' scores do not fit in threadgroup memory"
        return self.route.unsupported() or self.experts.unsupported()

    def check(self, *args: Any, **options: Any) -> float:
        with stacks.as_constants():
            return super().check(*args, **options)

    def example(self, size: Size) -> tuple[Any, ...]:
        # Whole stacks would take gigabytes, so the guide keeps the choice to a few experts.
        draw, route = Draw(), self.route
        held = min(route.used + 1, route.experts)
        x, _, _, routed, shared = self.experts.example(size, held)
        if route.hashed:
            guide = draw.choices(route.used, held, 50)
        else:
            guide = draw.normal(route.experts, std=0.2) + 100 * (mx.arange(route.experts) < held)
        logits = draw.normal(1, route.experts, std=3)
        return logits, guide, draw.integers(0, 50, 1), x, routed, shared
