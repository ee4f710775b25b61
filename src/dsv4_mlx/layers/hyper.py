"""Hyper-Connections: several residual streams, mixed by weights that depend on the token."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ..backend import Backend
from ..config import Config
from ..ops.hyper_mix import HyperMix, Streams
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

    def __call__(self, streams: Streams, norm: Norm, backend: Backend) -> tuple[mx.array, ...]:
        """The up-to-date streams, the normed input and, except at the head, the next mix."""
        return mix_streams(self, streams, (self.fn, self.base, self.scale), norm, backend)


def mix_streams(
    module: nn.Module,
    streams: Streams,
    weights: tuple[mx.array, mx.array, mx.array],
    norm: Norm,
    backend: Backend,
) -> tuple[mx.array, ...]:
    """Run the op with the settings of `module`, and `weights` as its fn, base and scale."""
    dtype, (batch, tokens, copies, width) = streams.values.dtype, streams.values.shape
    whole = (
        backend.target is not None and batch * tokens <= backend.target.tuning.fused_hyper_tokens
    )
    settings = (module.rounds, module.eps, norm.eps, module.lagged)
    op = HyperMix(dtype, weights[0].dtype, copies, width, *settings, whole)
    return backend.run(op, streams, *weights, norm.weight)
