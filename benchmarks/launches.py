"""Our kernels' launches in a decode step, and where the host's time goes."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from subject import model_from, parser_for

from dsv4_mlx.backend import Backend
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.models import Model

_CYCLE = 4
"""One step in so many completes a group of the ratio-4 layers."""


def count(model: Model, context: int) -> Counter[str]:
    """Launches of each kernel over one cycle. MLX's own few ops are not counted."""
    backend, launches = model.backend, Counter[str]()
    if backend.target is None:
        raise SystemExit("There is no GPU, so no kernel is launched.")
    launch, target = backend.target.launch, replace(backend.target, lazy=False)

    def counted(name: str, *args: Any, **options: Any) -> list[mx.array]:
        launches[name] += 1
        return launch(name, *args, **options)

    target.launch = counted  # type: ignore[method-assign]
    cache, model.backend = filled_cache(model, context), Backend(target)
    try:
        # The first cycle also launches the checks on first use.
        for _ in range(2):
            launches.clear()
            for token in range(_CYCLE):
                mx.eval(model(mx.array([[token]]), cache))
    finally:
        model.backend = backend
    return launches


def host_times(model: Model, context: int, steps: int) -> np.ndarray:
    """Mean seconds to build a step's graph, to submit it, and then to wait for the GPU."""
    cache, token, times = filled_cache(model, context), mx.array([[0]]), []
    for _ in range(2 * steps):
        marks = [time.perf_counter()]
        token = model(token, cache).argmax(axis=-1)
        marks.append(time.perf_counter())
        mx.async_eval(token)
        marks.append(time.perf_counter())
        mx.eval(token)
        times.append(np.diff([*marks, time.perf_counter()]))
    return np.mean(times[steps:], axis=0)


def report(model: Model, context: int = 32768, steps: int = 64) -> None:
    launches = count(model, context)
    for name, times in launches.most_common():
        print(f"{times / _CYCLE:7.1f}  {name}")
    total = launches.total() / _CYCLE
    print(f"{total:7.1f}  launches a token, {total / len(model.layers):.1f} a layer")
    build, submit, wait = host_times(model, context, steps) * 1e3
    print(f"a token: {build:.2f} ms to build, {submit:.2f} to submit, {wait:.2f} more to wait")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=32768)
    args = parser.parse_args()
    report(model_from(args), args.context)


if __name__ == "__main__":
    main()
