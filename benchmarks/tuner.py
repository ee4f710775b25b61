"""Times the table that `dsv4 tune` saved beside the built-in ones, in turns, on a whole model.

Run `DSV4_TUNING=metal dsv4 tune` first. On an NVIDIA GPU, that should end within 5% of CUDA's
table, which was tuned by hand.
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
from layouts import timer
from subject import model_from, parser_for

from dsv4_mlx.backend import Backend, saved_tuning
from dsv4_mlx.backend.tuning import TABLES, VARIABLE
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.cache import fork
from dsv4_mlx.models import Model


def prefill_timer(model: Model, context: int) -> Callable[[], float]:
    """Each call reads the same chunk, and gives the tokens a second."""
    filled, tokens = filled_cache(model, context), mx.arange(2048)[None] % model.config.vocab_size

    def prefill() -> float:
        cache, began = fork(filled), time.perf_counter()
        model(tokens, cache)
        mx.eval([entry.state for entry in cache])
        return tokens.size / (time.perf_counter() - began)

    return prefill


def in_turns(
    model: Model, backends: dict[str, Backend], speed: Callable[[], float], rounds: int
) -> list[dict[str, float]]:
    turns: list[dict[str, float]] = []
    for number in range(rounds + 1):
        turns.append({})
        for name, model.backend in list(backends.items())[:: -1 if number % 2 else 1]:
            turns[-1][name] = speed()
    # The first round compiles and traces.
    return turns[1:]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=40, help="of decoding, after each trace")
    args = parser.parse_args()
    if os.environ.get(VARIABLE) or not saved_tuning.path().exists():
        raise SystemExit(f"No saved table is in force. Run `dsv4 tune`, and unset {VARIABLE}.")
    model = model_from(args)
    if (target := model.backend.target) is None:
        raise SystemExit("There is no GPU, so there is no kernel to time.")
    tables = {**TABLES, "saved": target.tuning}
    targets = [(name, replace(target, tuning=t, verdicts={})) for name, t in tables.items()]
    for what, speed, rounds in [
        ("decode", timer(model, args.context), args.rounds),
        ("prefill", prefill_timer(model, args.context), -(-args.rounds // 10)),
    ]:
        turns: list[dict[str, float]] = []
        # Two traces of one step can differ by a few percent, so each table is traced in each place.
        for first in range(len(targets)):
            backends = {name: Backend(each) for name, each in targets[first:] + targets[:first]}
            turns += in_turns(model, backends, speed, rounds)
        for name in TABLES:
            ratio = statistics.median(turn["saved"] / turn[name] for turn in turns)
            base = statistics.median(turn[name] for turn in turns)
            print(f"{what}: {ratio:.3f} of the {base:.1f} tokens a second of {name}'s table")


if __name__ == "__main__":
    main()
