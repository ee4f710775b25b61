"""Measures what each routed expert's inputs look like on some text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..backend import Backend
from ..checkpoint.layerwise import Layerwise
from ..checkpoint.matching import Entry
from ..checkpoint.tensors import Reader
from ..errors import Error
from ..layers.linear import project_experts
from ..models import Model
from ..models.v4.model import Block
from .quantize import RUN

_PRIOR_TOKENS = 32
"""Each expert also counts this many of its layer's average token, since some see few or none."""


class _Observer(nn.Module):
    """Stands in for a stack of experts, and sums the products of each one's inputs."""

    def __init__(self, stack: nn.Module, backend: Backend, experts: int) -> None:
        super().__init__()
        self.stack, self.backend = stack, backend
        self.sums, self.counts = [mx.zeros(())] * experts, np.zeros(experts, np.float32)

    def __call__(self, x: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
        x, counts = x[:, 0], np.bincount(np.array(ids), minlength=len(self.counts))
        runs = mx.unflatten(x[mx.argsort(ids)].astype(mx.float32), -1, (-1, RUN)).swapaxes(0, 1)
        for expert, stop in enumerate(counts.cumsum().tolist()):
            if counts[expert]:
                own = runs[:, stop - int(counts[expert]) : stop]
                self.sums[expert] = self.sums[expert] + own.swapaxes(1, 2) @ own
        self.counts += counts
        mx.eval(self.sums)
        return project_experts(self.backend, x, self.stack, ids, ordered=sorted_indices)[:, None]

    def moments(self) -> np.ndarray:
        sums = np.stack(np.broadcast_arrays(*map(np.array, self.sums)))
        prior = _PRIOR_TOKENS * sums.sum(axis=0) / self.counts.sum()
        return np.asarray((sums + prior) / (self.counts[:, None, None, None] + _PRIOR_TOKENS))


def key_of(path: str) -> str:
    """Under which name `measure` reports a stack: w3 has the same inputs as w1."""
    return path.replace(".w3", ".w1")


def diagonal(moments: np.ndarray) -> np.ndarray:
    """The mean square of each column's inputs, `[experts, columns]`: llama.cpp's "imatrix"."""
    return moments.diagonal(axis1=-2, axis2=-1).reshape(len(moments), -1)


def nbytes_of(entries: Sequence[Entry]) -> int:
    """How much `measure` reports for these stacks."""
    shapes = {key_of(entry.slot.path): entry.slot.shape for entry in entries}
    return sum(4 * RUN * experts * columns for experts, _, columns in shapes.values())


def measure(
    model: Model,
    entries: list[Entry],
    read: Reader,
    windows: Sequence[Sequence[int]],
    report: Callable[[str, np.ndarray], None],
) -> None:
    """Report `[experts, columns / RUN, RUN, RUN]` for the trunk's stacks, a layer at a time.

    Each is the mean of `x[i] * x[j]` within a run of columns, over the tokens routed to an expert.
    An error `e` in a row of weights changes that row's output by `e . x`, so these give its cost.
    """

    @contextmanager
    def watch(number: int, layer: Block) -> Iterator[None]:
        experts, count = layer.ffn.experts, model.config.n_routed_experts
        for name in ("w1", "w2"):
            experts[name] = _Observer(experts[name], model.backend, count)
        yield
        for name in ("w1", "w2"):
            moments = experts[name].moments()
            if not np.isfinite(moments).all():
                raise Error(
                    f"The activations of layer {number} are not finite. "
                    "Check the source with `dsv4 eval`, and the kernels with `dsv4 doctor`."
                )
            report(f"layers.{number}.ffn.experts.{name}", moments)

    Layerwise(model, entries, read).run(windows, "Calibrating", watch)
