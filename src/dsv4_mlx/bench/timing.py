"""Finds the ops that a model runs, and times each kernel beside its reference."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from ..backend import Backend, Op, Size, Target
from ..cache import Step
from ..cache.history import History
from ..formats.draw import Draw
from ..formats.matrix import Matrix
from ..models import Model

_MAX_ROWS = 32768
"""Examples stop at this many rows of a matrix, which spares a copy of the whole vocabulary."""


class Trial(NamedTuple):
    error: float
    kernel_seconds: float
    reference_seconds: float


class _Survey(Backend):
    """Notes each op and builds its reference graph, which nobody evaluates."""

    def __init__(self, target: Target, size: Size) -> None:
        super().__init__(target)
        self.size = size
        self.seen: dict[Op, Size] = {}

    def run(self, op: Op, *args: Any) -> Any:
        leaves = tree_flatten(list(args), is_leaf=lambda x: isinstance(x, Matrix))
        rows = [leaf.rows for _, leaf in leaves if isinstance(leaf, Matrix)]
        self.seen.setdefault(op, self.size._replace(rows=min([*rows[:1], _MAX_ROWS])))
        return op.reference(*args)


def ops_of(model: Model, target: Target, size: Size) -> dict[Op, Size]:
    """The op variants of one pass at `size`, each with a size for its example. Computes nothing."""
    survey = _Survey(target, size)
    outline_pass(model, survey, size)
    return survey.seen


def outline_pass(model: Model, backend: Backend, size: Size) -> None:
    """Build the graph of one pass on `backend`, and drop it."""
    cache = model.make_cache()
    for entry in cache:
        entry.reserve(size.batch, size.context + size.tokens)
    tokens = mx.zeros((size.batch, size.tokens), mx.int32)
    step = Step.at(backend, tokens, [size.context] * size.batch, [size.tokens] * size.batch)
    step.inputs = model.host_inputs(tokens, [History()] * size.batch)
    model.forward(step, cache)


def seconds(work: Callable[[], Any], budget: float = 0.05) -> float:
    """The median time of `work`. Quick work runs in batches, to hide the wait for the GPU."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        mx.eval([work() for _ in range(count)])
        return (time.perf_counter() - start) / count

    timed(1)
    count = max(1, min(20, int(budget / 5 / timed(1))))
    return statistics.median(timed(count) for _ in range(5))


def ceilings(side: int = 8192) -> tuple[float, float]:
    """Bytes a second of an elementwise op, and FLOP/s of a bfloat16 product."""
    square = Draw().normal(side, side, dtype=mx.bfloat16)
    long = mx.tile(square, (8, 1))
    mx.eval(square, long)
    moving, multiplying = seconds(lambda: -long), seconds(lambda: square @ square)
    return 2 * long.nbytes / moving, 2 * side**3 / multiplying


def trial(op: Op, target: Target, size: Size) -> Trial:
    args = op.example(size)
    mx.eval([leaf for _, leaf in tree_flatten(list(args)) if isinstance(leaf, mx.array)])
    error = op.error(op.kernel(target, *args), op.reference(*args))
    return Trial(
        error, seconds(lambda: op.kernel(target, *args)), seconds(lambda: op.reference(*args))
    )
