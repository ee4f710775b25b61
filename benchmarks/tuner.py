"""Times the table that `dsv4 tune` saved beside the built-in ones, in turns, on a whole model.

Run `DSV4_TUNING=metal dsv4 tune` first. On an NVIDIA GPU, that should end within 5% of CUDA's
table, which was tuned by hand.
"""

from __future__ import annotations

import os
import statistics
from dataclasses import replace

from layouts import timer
from subject import model_from, parser_for

from dsv4_mlx.backend import Backend, saved_tuning
from dsv4_mlx.backend.tuning import TABLES, VARIABLE
from dsv4_mlx.bench.measure import measure


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument(
        "--rounds", type=int, default=30, help="of decoding; prefill has a tenth as many"
    )
    args = parser.parse_args()
    if os.environ.get(VARIABLE) or not saved_tuning.path().exists():
        raise SystemExit(f"No saved table is in force. Run `dsv4 tune`, and unset {VARIABLE}.")
    model = model_from(args)
    if (target := model.backend.target) is None:
        raise SystemExit("There is no GPU, so there is no kernel to time.")
    tables = {**TABLES, "saved": target.tuning}
    backends = {name: Backend(replace(target, tuning=t, verdicts={})) for name, t in tables.items()}
    decode, prefill = (
        timer(model, args.context),
        lambda: measure(model, args.context)["prefill_tps"],
    )
    for what, speed, rounds in [
        ("decode", decode, args.rounds),
        ("prefill", prefill, -(-args.rounds // 10)),
    ]:
        turns: list[dict[str, float]] = []
        # The first round compiles and traces.
        for number in range(rounds + 1):
            turns.append({})
            for name, model.backend in list(backends.items())[:: -1 if number % 2 else 1]:
                turns[-1][name] = speed()
        for name in TABLES:
            ratio = statistics.median(turn["saved"] / turn[name] for turn in turns[1:])
            base = statistics.median(turn[name] for turn in turns[1:])
            print(f"{what}: {ratio:.3f} of the {base:.1f} tokens a second of {name}'s table")


if __name__ == "__main__":
    main()
