"""Each kernel beside its plain-MLX reference, against this device's measured ceilings.

The arguments are those of one real pass. A decode op is timed over all the layers that run it, so
that its weights do not stay in the GPU's cache. Times include the launch, which is all that a small
kernel's time shows. Bytes count each needed input and output once.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from subject import model_from, parser_for

from dsv4_mlx.backend import Backend, Op, Target
from dsv4_mlx.backend.op import Fusion
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.bench.timing import ceilings
from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.models import Model
from dsv4_mlx.ops.attend import Attend
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.index_scores import IndexScores
from dsv4_mlx.ops.matmul import MatMul

Calls = list[tuple[Any, ...]]


class Capture(Backend):
    """Keeps the arguments of the first `most` calls of each variant."""

    compiles = False

    def __init__(self, target: Target, most: int) -> None:
        super().__init__(target, strict=True)
        self.most = most
        self.calls: dict[Op, Calls] = {}

    def run(self, op: Op, *args: Any) -> Any:
        if len(calls := self.calls.setdefault(op, [])) < self.most:
            calls.append(args)
        return super().run(op, *args)


def report(model: Model, context: int = 32768, chunk: int = 2048, side: int = 8192) -> None:
    if (target := model.backend.target) is None:
        raise SystemExit("There is no GPU, so there is no kernel to time.")
    bandwidth, flops = ceilings(side)
    print(f"ceilings: {bandwidth / 1e9:.0f} GB/s, {flops / 1e12:.0f} TFLOP/s")
    for name, tokens, most in (("decode", 1, 64), ("prefill", chunk, 1)):
        print(f"\n{name}, ending at {context} tokens; times in us")
        print(f"{'error':>8}{'kernel':>9}{'reference':>11}{'GB/s':>13}{'TFLOP/s':>13}  op")
        for op, calls in _capture(model, Capture(target, most), context, tokens).items():
            error = op.error(op.kernel(target, *calls[0]), op.reference(*calls[0]))
            kernel = _time(lambda *args, op=op: op.kernel(target, *args), calls)
            reference = _time(op.reference, calls[:4])
            costs = [_cost(op, args, op.kernel(target, *args)) for args in calls]
            moved, done = np.mean(costs, axis=0) / kernel
            print(
                f"{error:8.1e}{kernel * 1e6:9.0f}{reference * 1e6:11.0f}"
                f"{moved / 1e9:7.0f}{moved / bandwidth:6.0%}{done / 1e12:7.0f}{done / flops:6.0%}"
                f"  {re.sub(r'mlx.core.|[a-z_]+=', '', repr(op)):.110}",
                flush=True,
            )
            mx.clear_cache()


def _capture(model: Model, capture: Capture, context: int, tokens: int) -> dict[Op, Calls]:
    cache, backend = filled_cache(model, context - tokens), model.backend
    model.backend = capture
    try:
        mx.eval(model(Draw().integers(0, model.config.vocab_size, 1, tokens), cache))
    finally:
        model.backend = backend
    return capture.calls


def _time(function: Callable[..., Any], calls: Calls) -> float:
    """Seconds a call: the best of a few rounds. Building the graph is left out."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.2):
        results = [function(*args) for args in calls]
        start = time.perf_counter()
        mx.eval(results)
        times.append(time.perf_counter() - start)
    return min(times) / len(calls)


def _nbytes(*trees: Any) -> int:
    return sum(leaf.nbytes for _, leaf in tree_flatten(list(trees)) if isinstance(leaf, mx.array))


def _cost(op: Op, args: tuple[Any, ...], result: Any) -> tuple[float, float]:
    """Bytes, and the operations of its matrix products."""
    moved: float = _nbytes(args, result)
    if isinstance(op, Fusion):
        # What its ops leave unread, such as most experts, it leaves unread too.
        parts: list[tuple[float, float]] = []

        def run(part: Op, *its: Any) -> Any:
            out = part.reference(*its)
            needed, operations = _cost(part, its, out)
            parts.append((_nbytes(its, out) - needed, operations))
            return out

        op.apart(run, *args)
        unread, operations = map(sum, zip(*parts, strict=True))
        return moved - unread, operations
    if isinstance(op, FewExperts):
        _, chosen, _, routed, _ = args
        return moved - _nbytes(routed) * (1 - chosen.size / len(routed[0].planes[0])), 0
    if isinstance(op, MatMul):
        return moved, 2 * result.size * op.columns
    if isinstance(op, IndexScores):
        return moved, 2 * args[0].size * args[4]
    if isinstance(op, Attend):
        q, seen = args[0], args[3]
        rows = op.picked or seen.extent
        if op.ratio:
            moved -= seen.compressed.nbytes * max(
                1 - rows * q.shape[1] / seen.compressed.shape[1], 0
            )
        return moved, 4 * q.size * (op.window + rows)
    return moved, 0


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=32768)
    args = parser.parse_args()
    report(model_from(args), args.context)


if __name__ == "__main__":
    main()
