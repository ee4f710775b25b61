"""Measures how much each input of each routed expert matters on some text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn

from ..backend import Backend
from ..errors import Error
from ..layers.block import Block
from ..layers.linear import project_experts
from ..models import Model
from .layerwise import Layerwise
from .matching import Entry
from .tensors import Reader

_PRIOR_TOKENS = 8
"""Each expert also counts this many of its layer's average token, since some see few or none."""


class _Observer(nn.Module):
    """Stands in for a stack of experts, and sums the squares of each one's inputs."""

    def __init__(self, stack: nn.Module, backend: Backend, experts: int) -> None:
        super().__init__()
        self.stack, self.backend, self.experts = stack, backend, experts
        self.squares, self.counts = mx.zeros(()), mx.zeros(())

    def __call__(self, x: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
        x = x[:, 0]
        # A product, not a scatter: atomic sums would differ from run to run.
        routed = (mx.arange(self.experts)[:, None] == ids).astype(mx.float32)
        self.squares = self.squares + routed @ x.astype(mx.float32).square()
        self.counts = self.counts + routed.sum(axis=1, keepdims=True)
        mx.eval(self.squares, self.counts)
        return project_experts(self.backend, x, self.stack, ids, ordered=sorted_indices)[:, None]

    def mean_squares(self) -> mx.array:
        average = self.squares.sum(axis=0) / self.counts.sum()
        return (self.squares + _PRIOR_TOKENS * average) / (self.counts + _PRIOR_TOKENS)


def measure(
    model: Model, entries: list[Entry], read: Reader, windows: Sequence[Sequence[int]]
) -> dict[str, mx.array]:
    """`[experts, columns]` for each stack of the trunk, by its path.

    An error in a weight reaches the output in proportion to the input that it multiplies, so a
    column's importance is the mean square of that input over the tokens routed to the expert.
    """
    found: dict[str, mx.array] = {}

    @contextmanager
    def watch(number: int, layer: Block) -> Iterator[None]:
        experts, count = layer.ffn.experts, model.config.n_routed_experts
        for name in ("w1", "w2"):
            experts[name] = _Observer(experts[name], model.backend, count)
        yield
        # w3 has the same inputs as w1.
        for name, observer in {"w1": experts.w1, "w3": experts.w1, "w2": experts.w2}.items():
            squares = found[f"layers.{number}.ffn.experts.{name}"] = observer.mean_squares()
            if not mx.isfinite(squares).all().item():
                raise Error(
                    f"The activations of layer {number} are not finite. "
                    "Check the source with `dsv4 eval`, and the kernels with `dsv4 doctor`."
                )

    Layerwise(model, entries, read).streams(windows, "Calibrating", watch)
    return found
