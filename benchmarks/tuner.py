"""Tunes from one built-in table, then times the result beside both, in turns, on a whole model.

Started from Metal's table on an NVIDIA GPU, it should end near CUDA's, which was tuned by hand.
Nothing is saved.
"""

from __future__ import annotations

import statistics
import time
from dataclasses import replace

from layouts import timer
from subject import model_from, parser_for

from dsv4_mlx.backend import Backend
from dsv4_mlx.backend.tuning import CANDIDATES, COMBINATIONS, TABLES
from dsv4_mlx.bench.measure import measure
from dsv4_mlx.bench.random import LAYOUTS
from dsv4_mlx.tune.report import line_of
from dsv4_mlx.tune.rig import WORKLOADS, Rig
from dsv4_mlx.tune.sample import sample_of
from dsv4_mlx.tune.search import Search


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--start", choices=list(TABLES), default="metal")
    parser.add_argument("--minutes", type=float, default=5, help="after the first kernels compile")
    parser.add_argument("--context", type=int, default=8192, help="of the comparison")
    parser.add_argument(
        "--rounds", type=int, default=15, help="of decoding; prefill has a fifth as many"
    )
    args = parser.parse_args()
    model = model_from(args)
    if (target := model.backend.target) is None:
        raise SystemExit("There is no GPU, so there is no kernel to tune.")
    backends = {name: Backend(replace(target, tuning=t, verdicts={})) for name, t in TABLES.items()}
    sample = sample_of(model.config, LAYOUTS[args.layout], model.dtype, backends[args.start])
    rig, began = Rig(sample, WORKLOADS, time.perf_counter), time.perf_counter()
    for workload in WORKLOADS:
        rig.seconds(TABLES[args.start], workload)
        print(f"{time.perf_counter() - began:4.0f} s  compiled for {workload.name}", flush=True)
    search = Search(rig, TABLES[args.start], time.perf_counter() + 60 * args.minutes)
    for trial in search.trials(CANDIDATES, COMBINATIONS):
        print(f"{time.perf_counter() - began:4.0f} s  {line_of(trial)}", flush=True)
    print(f"finished: {search.finished}\n{search.best}", flush=True)

    backends["tuned"] = Backend(replace(target, tuning=search.best, verdicts={}))
    decode, prefill = (
        timer(model, args.context),
        lambda: measure(model, args.context)["prefill_tps"],
    )
    for what, speed, rounds in [
        ("decode", decode, args.rounds),
        ("prefill", prefill, -(-args.rounds // 5)),
    ]:
        turns: list[dict[str, float]] = []
        # The first round compiles and traces.
        for _ in range(rounds + 1):
            turns.append({})
            for name, model.backend in backends.items():
                turns[-1][name] = speed()
        for name in TABLES:
            ratio = statistics.median(turn["tuned"] / turn[name] for turn in turns[1:])
            base = statistics.median(turn[name] for turn in turns[1:])
            print(f"{what}: {ratio:.3f} of the {base:.1f} tokens a second of {name}'s table")


if __name__ == "__main__":
    main()
