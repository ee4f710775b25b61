"""Decode speed of full-size Flash in each weight layout, as a share of the q2 layout's.

Each model takes turns with q2 in one process, since the host's speed drifts. All layers share one
set of experts, and only two models exist at a time, which take under 35 GB.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import mlx.core as mx
from mlx_lm.generate import generate_step

from dsv4_mlx.backend import BACKENDS
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.bench.random import EXPERT_FORMATS, LAYOUTS, random_model
from dsv4_mlx.models import Model

STEPS = 8
"""In a turn. Long turns are as noisy as short ones, so many short ones tell more."""


def expert_types(text: str) -> list[str]:
    names = list(EXPERT_FORMATS) if text == "all" else text.split(",")
    if unknown := [name for name in names if name not in EXPERT_FORMATS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]} is none of {', '.join(EXPERT_FORMATS)}")
    return names


def timer(model: Model, context: int) -> Callable[[], float]:
    """Each call decodes further through mlx-lm's loop, and gives the tokens a second."""
    cache = filled_cache(model, context - 1)

    def decode() -> float:
        tokens = generate_step(mx.array([5]), model, max_tokens=STEPS + 1, prompt_cache=cache)
        times = [time.perf_counter() for _ in tokens]
        mx.synchronize()
        return STEPS / (times[-1] - times[0])

    # Each shape of step is traced before the clock runs.
    decode()
    return decode


def compare(name: str, model: Model, q2: Callable[[], float], context: int, rounds: int) -> None:
    decode = timer(model, context)
    turns = [(decode(), q2()) for _ in range(rounds)]
    speed, base = map(statistics.median, zip(*turns, strict=True))
    share = statistics.median(ours / theirs for ours, theirs in turns)
    print(
        f"{name:13}{speed:7.1f} tokens a second, {share:4.0%} of q2's {base:.1f}; "
        f"{len(model.backend.fallbacks)} fallbacks, peak {mx.get_peak_memory() / 1e9:.0f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--experts",
        type=expert_types,
        metavar="TYPE,...",
        help="time q2 with routed experts of these types, or `all`, in place of the layouts",
    )
    args = parser.parse_args()

    def make(layout: str, experts: str | None = None) -> Model:
        return random_model(
            "flash", layout, experts=experts, share_experts=True, backend=args.backend
        )

    q2 = timer(make("q2"), args.context)
    for name in args.experts or [layout for layout in LAYOUTS if layout != "q2"]:
        model = make("q2", name) if args.experts else make(name)
        compare(name, model, q2, args.context, args.rounds)
        del model
        gc.collect()
        mx.clear_cache()


if __name__ == "__main__":
    main()
