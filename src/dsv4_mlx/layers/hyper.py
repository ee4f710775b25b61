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
        dtype, (_, _, copies, width) = streams.values.dtype, streams.values.shape
        op = HyperMix(
            dtype, self.fn.dtype, copies, width, self.rounds, self.eps, norm.eps, self.lagged
        )
        return backend.run(op, streams, self.fn, self.base, self.scale, norm.weight)


class Collapse(nn.Module):
    """V4.1's head, which has no weights: the last sublayer has already derived the shares."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        copies = config.hc_mult
        # The op also derives shares for a next sublayer, of which there is none.
        self._unused = mx.zeros((copies, copies * config.hidden_size)), mx.zeros(copies), mx.ones(1)
        self.eps = config.hc_eps
        mx.eval(self._unused)

    def __call__(self, streams: Streams, norm: Norm, backend: Backend) -> tuple[mx.array, ...]:
        """The up-to-date streams, and the normed input of the head."""
        dtype, (_, _, copies, width) = streams.values.dtype, streams.values.shape
        op = HyperMix(dtype, mx.float32, copies, width, 0, self.eps, norm.eps, lagged=True)
        return backend.run(op, streams, *self._unused, norm.weight)
