"""The mixture of experts: a router, the routed experts and one shared expert."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear

from ..backend import Backend
from ..cache import Step
from ..config import Config, LayerPlan
from ..formats.matrix import Dense, Matrix
from ..ops import linear as ops
from ..ops.by_expert import FEWEST
from ..ops.few_experts import FewExperts, swiglu
from ..ops.route import Route
from ..ops.routed_experts import RoutedExperts
from .linear import matrix_of, project, project_experts

_MAX_PAIRS = 1 << 15
"""MLX's expert matmul has been wrong on some chips for more rows than this."""
_INSIDE = tuple(
    f"ffn.{kind}"
    for kind in ("router_logits", "experts", "expert_weights", "expert_outputs", "shared_output")
)
"""The hook points between the router's logits and the output."""


class Router(nn.Module):
    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        experts, used = config.n_routed_experts, config.num_experts_per_tok
        self.weight = mx.zeros((experts, config.hidden_size))
        if plan.hashed:
            self.tid2eid = mx.zeros((config.vocab_size, used), mx.int32)
        else:
            self.bias = mx.zeros((experts,))
        # Neither has a gradient: they only choose.
        self.freeze(keys=["tid2eid", "bias"])
        self.settings = partial(Route, experts, used, plan.hashed, config.routed_scaling_factor)

    def __call__(self, x: mx.array, step: Step) -> tuple[mx.array, mx.array]:
        """`[batch, tokens, hidden]` -> the chosen experts and their weights."""
        return self.choose(self.logits(x, step.backend), step)

    def logits(self, x: mx.array, backend: Backend) -> mx.array:
        matrix = Matrix(Dense(self.weight.dtype), (self.weight,))
        return ops.project(backend, x, [matrix], [mx.float32])[0]

    def route(self, step: Step) -> tuple[Route, mx.array]:
        """The op that chooses in this step, and its guide."""
        hashed = "tid2eid" in self
        guide = self.tid2eid if hashed else self.choice_bias(step)
        return self.settings(few=hashed and step.tokens.size < 8, varied=guide.ndim == 3), guide

    def choose(self, logits: mx.array, step: Step) -> tuple[mx.array, mx.array]:
        logits, (op, guide) = step.hook("ffn.router_logits", logits), self.route(step)
        chosen, weights = step.backend.run(op, logits, guide, step.tokens)
        if (forced := step.hook("ffn.experts", chosen)) is not chosen:
            # A token whose experts were changed gets the router's weights for the new ones.
            kept = (forced == chosen).all(axis=-1, keepdims=True)
            weights = mx.where(kept, weights, op.weigh(logits, forced))
        return forced, step.hook("ffn.expert_weights", weights)

    def choice_bias(self, step: Step) -> mx.array:
        """Added to the scores to choose the experts, but not to weigh them."""
        return self.bias


class Expert(nn.Module):
    """The three matrices of a SwiGLU, or three stacks of them."""

    def __init__(self, config: Config, linear: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.w1, self.w3 = linear(hidden, inner), linear(hidden, inner)
        self.w2 = linear(inner, hidden)

    def matrices(self) -> list[Matrix]:
        """w1, w3 and w2; or none, if any of them does more than multiply, as with an adapter."""
        matrices = [m for w in (self.w1, self.w3, self.w2) if (m := matrix_of(w))]
        return matrices if len(matrices) == 3 else []


class MoE(nn.Module):
    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        stack = partial(SwitchLinear, num_experts=config.n_routed_experts, bias=False)
        self.gate = Router(config, plan)
        self.experts = Expert(config, stack)
        self.shared_experts = Expert(config, partial(nn.Linear, bias=False))
        self.limit, self.used = config.swiglu_limit, config.num_experts_per_tok

    def __call__(self, x: mx.array, step: Step, logits: mx.array | None = None) -> mx.array:
        """`[batch, tokens, hidden]` -> the same. `logits` are the router's, if they are known."""
        given, x = x, step.hook("ffn.input", x)
        if logits is None:
            logits = self.gate.logits(x, step.backend)
        elif x is not given:
            # They would round differently, and a token that was left alone must not change at all.
            logits = mx.where((x == given).all(), logits, self.gate.logits(x, step.backend))
        if (mixed := self.route_and_mix(x, logits, step)) is not None:
            return mixed
        chosen, weights = self.gate.choose(logits, step)
        mixed, each = self.outputs(x, chosen, weights, step)
        return mixed if each is None else self._hook_outputs(x, each, weights, mixed, step)

    def route_and_mix(self, x: mx.array, logits: mx.array, step: Step) -> mx.array | None:
        """The output, if one op can choose the experts and run them. Hooks need the two apart."""
        backend = step.backend
        if not step.fuses(backend.tuning.fused_route) or step.hooked(*_INSIDE):
            return None
        routed, shared = self.experts.matrices(), self.shared_experts.matrices()
        if not are_few(backend, x, routed, shared):
            return None
        route, guide = self.gate.route(step)
        experts = FewExperts.serving(backend.tuning, x, self.used, routed, shared, self.limit)
        if (op := RoutedExperts(route, experts)).unsupported():
            return None
        return backend.run(op, logits, guide, step.tokens, x, routed, shared)

    def outputs(
        self, x: mx.array, chosen: mx.array, weights: mx.array, step: Step
    ) -> tuple[mx.array, mx.array | None]:
        """The sum of the experts' outputs and, only if a hook wants them, each routed one's."""
        mixed = self._mix(x, chosen, weights, step.backend)
        if not step.hooked("ffn.expert_outputs", "ffn.shared_output"):
            return mixed, None
        return mixed, mx.unflatten(self._each(x, chosen, step.backend), 0, chosen.shape)

    def _hook_outputs(
        self, x: mx.array, each: mx.array, weights: mx.array, mixed: mx.array, step: Step
    ) -> mx.array:
        """Each expert's output, which the fused op never holds, and their sum after any edit."""
        shared = self._shared(x, step.backend)
        new_each = step.hook("ffn.expert_outputs", each)
        new_shared = step.hook("ffn.shared_output", shared)
        if new_each is each and new_shared is shared:
            return mixed
        edited = self._sum(new_each, weights, new_shared)
        if step.backend.target is None:
            return edited
        # The fused op rounds differently, and a token that was left alone must not change at all.
        kept = (new_each == each).all(axis=(2, 3)) & (new_shared == shared).all(axis=2)
        return mx.where(kept[..., None], mixed, edited)

    def _mix(self, x: mx.array, chosen: mx.array, weights: mx.array, backend: Backend) -> mx.array:
        routed, shared = self.experts.matrices(), self.shared_experts.matrices()
        if are_few(backend, x, routed, shared):
            op = FewExperts.serving(backend.tuning, x, self.used, routed, shared, self.limit)
            return backend.run(op, x, chosen, weights, routed, shared)
        return self._sum(self._each(x, chosen, backend), weights, self._shared(x, backend))

    def _each(self, x: mx.array, chosen: mx.array, backend: Backend) -> mx.array:
        """`[tokens * used, hidden]`: each chosen expert's output, before its weight."""
        routed, dtype = self.experts.matrices(), x.dtype
        rows, ids = x.flatten(0, -2), chosen.flatten(0, -2)
        if (
            routed
            and chosen.size >= FEWEST
            and all(
                ops.plan_for_experts(backend, stack, chosen.size, columns, dtype) is ops.Plan.TILES
                for stack, columns in _with_columns(routed)
            )
        ):
            return self._on_kernels(rows, ids.flatten(), routed, backend)
        block = _MAX_PAIRS // self.used
        blocks = (slice(start, start + block) for start in range(0, len(rows), block))
        return mx.concatenate([self._sorted(rows[at], ids[at], backend) for at in blocks])

    def _sum(self, each: mx.array, weights: mx.array, shared: mx.array) -> mx.array:
        outputs = mx.split(each.reshape(*shared.shape[:-1], -1), self.used, axis=-1)
        return _weighted_sum(outputs, mx.split(weights, self.used, -1), shared)

    def _on_kernels(
        self, x: mx.array, ids: mx.array, matrices: list[Matrix], backend: Backend
    ) -> mx.array:
        """`[tokens * used, hidden]`. Our kernel fetches each expert's tokens where they lie."""
        w1, w3, w2 = matrices
        apply = partial(ops.project_pairs, backend, pairs=ops.pairs_of(backend, ids, w1, x.dtype))
        return apply(_activate(apply(x, w1), apply(x, w3), self.limit), w2)

    def _sorted(self, x: mx.array, chosen: mx.array, backend: Backend) -> mx.array:
        """The same for any modules. Sorting lets an expert's tokens share one read of it."""
        ids, ordered = chosen.flatten(), chosen.size >= backend.tuning.sort_pairs_from
        order = mx.argsort(ids) if ordered else mx.arange(ids.size)
        ids, x = ids[order] if ordered else ids, x[order // self.used]

        def apply(stack: nn.Module, x: mx.array) -> mx.array:
            return project_experts(backend, x, stack, ids, ordered=ordered)

        w = self.experts
        out = apply(w.w2, _activate(apply(w.w1, x), apply(w.w3, x), self.limit))
        return out[mx.argsort(order)] if ordered else out

    def _shared(self, x: mx.array, backend: Backend) -> mx.array:
        w = self.shared_experts
        gate, up = project(backend, x, [w.w1, w.w3])
        return project(backend, _activate(gate, up, self.limit), [w.w2])[0]


def are_few(backend: Backend, x: mx.array, routed: list[Matrix], shared: list[Matrix]) -> bool:
    """Whether `FewExperts` takes these tokens and matrices."""
    tokens, dtype = x.size // x.shape[-1], x.dtype
    return bool(routed and shared) and all(
        ops.plan_for(backend, matrix, tokens, columns, dtype, dtype) is ops.Plan.MATVEC
        for matrix, columns in (*_with_columns(routed), *_with_columns(shared))
    )


def _with_columns(matrices: list[Matrix]) -> list[tuple[Matrix, int]]:
    w1, w3, w2 = matrices
    return [(w1, w2.rows), (w3, w2.rows), (w2, w1.rows)]


def _fused(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """One pass over memory on a GPU. On the CPU, compiling would cost more than it saves."""
    compiled = mx.compile(function, shapeless=True)
    return lambda *args: (compiled if mx.default_device().type == mx.gpu else function)(*args)


@_fused
def _activate(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    return swiglu(gate, up, limit).astype(gate.dtype)


@_fused
def _weighted_sum(outputs: list[mx.array], weights: list[mx.array], shared: mx.array) -> mx.array:
    terms = (output * weight for output, weight in zip(outputs, weights, strict=True))
    return sum(terms, shared).astype(shared.dtype)
