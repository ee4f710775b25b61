"""The mixture of experts of a streamed layer. It runs `MoE`'s own code, on slots."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import SwitchLinear

from ..backend.dry_run import DryRun
from ..cache import Step
from ..errors import Error
from ..formats.matrix import Matrix
from ..layers.experts import Expert, MoE, are_few
from ..layers.linear import module_for
from ..ops.split_experts import EarlyExperts, LateExperts
from .sources import MATRICES
from .stages import Stages

ROUTED = "streaming.routed"
"""If `Step.shared` has this key, a layer stops after its router, and leaves the routing there."""
SWEEPING = "streaming.sweeping"
"""If `Step.shared` has this key, the pass reads whole layers however few tokens it has."""

WHOLE_FROM = 512
"""From so many tokens on, nearly every expert is needed, and a layer is read before its router."""
_CROWDED = 4
"""From so many tokens for each matrix of a stack, MLX changes its way to multiply."""

Outputs = tuple[mx.array, mx.array | None]


class Begun(NamedTuple):
    """As in `ops/split_experts.py`."""

    early: mx.array
    found: mx.array


def refusal(what: str) -> Error:
    return Error(
        f"{what} needs the routed experts in memory, and this model streams them from disk. "
        "Load it without expert_cache_gb, on a machine that it fits."
    )


class OnDisk(nn.Module):
    """Stands where a stack of experts would, so that tools which look for one are refused."""

    def to_lora(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal("Training a LoRA adapter")


class StreamedMoE(MoE):
    def __init__(self, resident: MoE, stages: Stages, layer: int) -> None:
        """It takes over the router and the shared expert of `resident`."""
        _take_over(self, resident, [OnDisk() for _ in MATRICES])
        self.stages, self.layer = stages, layer

    def route_and_mix(self, x: mx.array, logits: mx.array, step: Step) -> None:
        """Never in one op, since the host must see the routing."""

    def outputs(self, x: mx.array, chosen: mx.array, weights: mx.array, step: Step) -> Outputs:
        store = self.stages.store
        if ROUTED in step.shared:
            step.shared[ROUTED] = x, chosen, weights
            return x, None
        if isinstance(step.backend, DryRun):
            return self.on_pool(x, chosen, weights, step)
        if (SWEEPING in step.shared or step.tokens.size >= WHOLE_FROM) and not store.rehearsing:
            # Attention and the router run while the last reads come in.
            mx.async_eval(chosen)
            stacks = self.stages.whole(self.layer, chosen)
            store.launch(out := self._with(stacks).outputs(x, chosen, weights, step))
            return out
        return self._as_needed(x, chosen, weights, step)

    def on_pool(self, x: mx.array, chosen: mx.array, weights: mx.array, step: Step) -> Outputs:
        """A graph that is right if it is launched straight after `ExpertStore.bring`."""
        pool = self.stages.store.pools[self.layer]
        return self._with(pool.matrices()).outputs(x, pool.slots[self.layer][chosen], weights, step)

    def begin(self, x: mx.array, chosen: mx.array, weights: mx.array, step: Step) -> Begun | None:
        """The work that need not wait for the misses, if our kernels can do it apart.

        The graph is right if it is launched straight after `ExpertStore.publish`.
        """
        pool, backend = self.stages.store.pools[self.layer], step.backend
        matrices = pool.matrices(), self.shared_experts.matrices()
        if not are_few(backend, x, *matrices):
            return None
        op = EarlyExperts.serving(backend.tuning, x, self.used, *matrices, self.limit)
        return Begun(*backend.run(op, x, chosen, weights, *matrices, pool.found[self.layer]))

    def finish(
        self, x: mx.array, chosen: mx.array, weights: mx.array, begun: Begun | None, step: Step
    ) -> mx.array:
        """As `on_pool`, going on from what `begin` gave."""
        if begun is None:
            return self.on_pool(x, chosen, weights, step)[0]
        pool, backend = self.stages.store.pools[self.layer], step.backend
        matrices = pool.matrices(), self.shared_experts.matrices()
        op = LateExperts.serving(backend.tuning, x, self.used, *matrices, self.limit)
        return backend.run(op, x, chosen, weights, *matrices, pool.slots[self.layer], *begun)

    def _as_needed(self, x: mx.array, chosen: mx.array, weights: mx.array, step: Step) -> Outputs:
        store, layer = self.stages.store, self.layer
        pool, count = store.pools[layer], store.layers[layer].count
        self.stages.close()
        posted = store.mailbox.send(chosen)
        out: Outputs
        if chosen.size < _CROWDED * count:
            out = self.on_pool(x, chosen, weights, step)
        else:
            # The result depends on the way to multiply, so the stack must have its usual length.
            stacks = pool.matrices(pool.slots[layer][:count])
            out = self._with(stacks).outputs(x, chosen, weights, step)
        experts: np.ndarray = store.note(layer, store.mailbox.receive(posted))
        if len(experts) <= pool.count:
            store.bring(layer, experts)
        else:
            out = self._with(self.stages.some(layer, experts)).outputs(x, chosen, weights, step)
        store.launch(out)
        self.stages.close()
        return out

    def _with(self, stacks: list[Matrix]) -> MoE:
        """A resident layer that has these stacks."""
        resident = MoE.__new__(MoE)
        _take_over(resident, self, [module_for(stack, SwitchLinear) for stack in stacks])
        return resident


def _take_over(new: MoE, old: MoE, stacks: list[nn.Module]) -> None:
    """Make `new` a shallow copy of `old`, with other routed experts."""
    dict.update(new, old)
    new.__dict__.update(old.__dict__)
    new.experts = Expert.__new__(Expert)
    nn.Module.__init__(new.experts)
    dict.update(new.experts, zip(MATRICES, stacks, strict=True))
