"""Decode speed of full-size Flash in each weight layout, as a share of the q2 layout's.

The layouts take turns in one process, since the host's speed drifts. All layers share one set of
experts, so the four models take about 50 GB together.
"""

from __future__ import annotations

import argparse
import statistics

from dsv4_mlx.backend import BACKENDS
from dsv4_mlx.bench.measure import measure
from dsv4_mlx.bench.random import LAYOUTS, random_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    models = {
        layout: random_model("flash", layout, share_experts=True, backend=args.backend)
        for layout in LAYOUTS
    }
    speeds: dict[str, list[float]] = {layout: [] for layout in models}
    for _ in range(args.rounds):
        for layout, model in models.items():
            speeds[layout].append(measure(model, args.context, prefill=False)["decode_tps"])
    for layout, each in speeds.items():
        share = statistics.median(a / b for a, b in zip(each, speeds["q2"], strict=True))
        print(
            f"{layout:10}{statistics.median(each):7.1f} tokens a second, {share:.0%} of q2  {each}"
        )


if __name__ == "__main__":
    main()
