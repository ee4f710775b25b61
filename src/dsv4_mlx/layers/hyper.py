"""Hyper-Connections: several residual streams, mixed by weights that depend on the token."""

from __future__ import annotations

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ..backend import Backend
from ..cache import Step
from ..config import Config
from ..ops.hyper_mix import HyperMix, Streams
from ..ops.hyper_router import HyperMixAndRouter
from ..ops.rope import rms
from .linear import Norm


class HyperConnection(nn.Module):
    """Reads a sublayer's input from the streams and decides how its output is written back."""

    def __init__(self, config: Config, *, head: bool = False, lagged: bool = False) -> None:
        super().__init__()
        copies = config.hc_mult
        outputs = copies if head else copies * (copies + 2)
        self.fn = mx.zeros((outputs, copies * config.hidden_size))
        self.base = mx.zeros((outputs,))
        self.scale = mx.ones((1 if head else 3,))
        self.rounds, self.eps = 0 if head else config.hc_sinkhorn_iters, config.hc_eps
        self.lagged = lagged

    def __call__(
        self, streams: Streams, norm: Norm, backend: Backend, router: mx.array | None = None
    ) -> tuple[mx.array, ...]:
        """The up-to-date streams, the normed input and, except at the head, the next mix.

        Given the `router`'s weight, for a single token, the router's logits follow.
        """
        return mix_streams(self, streams, (self.fn, self.base, self.scale), norm, backend, router)

    def shares(self, values: mx.array, norm: Norm) -> mx.array:
        """`[batch, tokens, copies]`: the weights that it reads with, which stay inside the op."""
        copies = values.shape[2]
        logits = rms(values.flatten(2), None, norm.eps) @ self.fn[:copies].astype(mx.float32).T
        return mx.sigmoid(self.scale[0] * logits + self.base[:copies]) + self.eps


def mix_streams(
    module: nn.Module,
    streams: Streams,
    weights: tuple[mx.array, mx.array, mx.array],
    norm: Norm,
    backend: Backend,
    router: mx.array | None = None,
) -> tuple[mx.array, ...]:
    """Run the op with the settings of `module`, and `weights` as its fn, base and scale."""
    dtype, (batch, tokens, copies, width) = streams.values.dtype, streams.values.shape
    whole = (
        backend.target is not None and batch * tokens <= backend.target.tuning.fused_hyper_tokens
    )
    settings = (module.rounds, module.eps, norm.eps, module.lagged)
    op = HyperMix(dtype, weights[0].dtype, copies, width, *settings, whole)
    if router is None:
        return backend.run(op, streams, *weights, norm.weight)
    fused = HyperMixAndRouter(op, len(router), router.dtype)
    return backend.run(fused, router, streams, *weights, norm.weight)


def hook_mix(step: Step, sublayer: str, mix: mx.array) -> mx.array:
    """The hook points in the rows of `Streams.mix`: `write`, `mix` and, if lagged, `read`."""
    kinds = [f"{sublayer}.{part}" for part in ("write", "mix", "read")]
    if not step.hooked(*kinds):
        return mix
    write, among, read = mx.split(mix, [1, mix.shape[3] + 1], axis=2)
    rows = [step.hook(kinds[0], write[:, :, 0])[:, :, None], step.hook(kinds[1], among)]
    if read.size:
        rows.append(step.hook(kinds[2], read[:, :, 0])[:, :, None])
    return mx.concatenate(rows, axis=2) if step.edited(*kinds) else mix


def hook_streams(
    step: Step, streams: Streams, write: Callable[[Streams, Backend], mx.array], lagged: bool
) -> Streams:
    """The hook point after a layer, where the pending output is written early if it is wanted."""
    if not step.hooked("streams"):
        return streams
    edited = step.hook("streams", write(streams, step.backend))
    if not step.edited("streams"):
        return streams
    return Streams.of(edited, streams.shares if lagged else None)
