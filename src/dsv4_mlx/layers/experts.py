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
from ..ops.matvec import MAX_TOKENS
from ..ops.route import Route
from .adapters import base_of
from .linear import matrix_of, project, project_experts

_SORT_FROM = 64
"""Below this many (token, expert) pairs, MLX's own expert matmul gains nothing from sorting."""
_MAX_PAIRS = 1 << 15
"""MLX's expert matmul has been wrong on some chips for more rows than this."""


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

    def __call__(
        self, x: mx.array, ids: mx.array, backend: Backend, visual: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        """`[batch, tokens, hidden]` and token ids -> the chosen experts and their weights.

        Tokens that are `visual`, which only V4.1 has, choose with a bias of their own.
        """
        matrix = Matrix(Dense(self.weight.dtype), (self.weight,))
        (logits,) = ops.project(backend, x, [matrix], [mx.float32])
        op = self.settings(few="tid2eid" in self and ids.size < 8, varied=visual is not None)
        guide = self.tid2eid if op.hashed else self.bias
        if visual is not None:
            guide = mx.where(visual[..., None], self.bias_vl, guide)
        return backend.run(op, logits, guide, ids)


class Expert(nn.Module):
    """The three matrices of a SwiGLU, or three stacks of them."""

    def __init__(self, config: Config, linear: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        self.w1, self.w3 = linear(hidden, inner), linear(hidden, inner)
        self.w2 = linear(inner, hidden)

    def on_kernels(self, backend: Backend, dtype: mx.Dtype) -> list[Matrix]:
        """Those of w1, w3 and w2 that our kernels multiply by."""
        matrices = [m for w in (self.w1, self.w3, self.w2) if (m := matrix_of(base_of(w)))]
        # The rows of each are the columns of another.
        if any(matrix.rows < ops.NARROWEST for matrix in matrices):
            return []
        return [matrix for matrix in matrices if ops.on_kernel(backend, matrix, dtype, dtype)]

    @property
    def adapted(self) -> bool:
        return any(base_of(module) is not module for module in (self.w1, self.w3, self.w2))


class MoE(nn.Module):
    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        stack = partial(SwitchLinear, num_experts=config.n_routed_experts, bias=False)
        self.gate = Router(config, plan)
        self.experts = Expert(config, stack)
        self.shared_experts = Expert(config, partial(nn.Linear, bias=False))
        self.limit, self.used = config.swiglu_limit, config.num_experts_per_tok

    def __call__(self, x: mx.array, step: Step) -> mx.array:
        """`[batch, tokens, hidden]` -> the same."""
        chosen, weights = self.gate(x, step.tokens, step.backend, step.inputs.get("visual"))
        return self._mix(x, chosen, weights, step.backend)

    def _mix(self, x: mx.array, chosen: mx.array, weights: mx.array, backend: Backend) -> mx.array:
        routed = self.experts.on_kernels(backend, x.dtype)
        shared = self.shared_experts.on_kernels(backend, x.dtype)
        adapted = self.experts.adapted or self.shared_experts.adapted
        few = chosen.size <= MAX_TOKENS * self.used and not adapted
        if few and all(len(w) == 3 and w[0].format == w[1].format for w in (routed, shared)):
            up, down = ((routed[n].format, shared[n].format) for n in (0, 2))
            sizes = (x.shape[-1], shared[0].rows, self.used)
            op = FewExperts(up, down, x.dtype, *sizes, self.limit, chosen.size // self.used)
            return backend.run(op, x, chosen, weights, routed, shared)
        rows, ids = x.flatten(0, -2), chosen.flatten(0, -2)
        if len(routed) == 3 and not self.experts.adapted and chosen.size >= FEWEST:
            each = self._on_kernels(rows, ids.flatten(), routed, backend)
        else:
            block = _MAX_PAIRS // self.used
            blocks = (slice(start, start + block) for start in range(0, len(rows), block))
            each = mx.concatenate([self._sorted(rows[at], ids[at], backend) for at in blocks])
        outputs = mx.split(each.reshape(*x.shape[:-1], -1), self.used, axis=-1)
        return _weighted_sum(outputs, mx.split(weights, self.used, -1), self._shared(x, backend))

    def _on_kernels(
        self, x: mx.array, ids: mx.array, matrices: list[Matrix], backend: Backend
    ) -> mx.array:
        """`[tokens * used, hidden]`. Our kernel fetches each expert's tokens where they lie."""
        w1, w3, w2 = matrices
        apply = partial(ops.project_pairs, backend, pairs=ops.pairs_of(backend, ids, w1, x.dtype))
        return apply(_activate(apply(x, w1), apply(x, w3), self.limit), w2)

    def _sorted(self, x: mx.array, chosen: mx.array, backend: Backend) -> mx.array:
        """The same for any modules. Sorting lets an expert's tokens share one read of it."""
        ids, ordered = chosen.flatten(), chosen.size >= _SORT_FROM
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
