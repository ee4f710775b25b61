"""Draw speed against context, from files that `dsv4 bench --json` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("--output", default="speed.png")
    args = parser.parse_args()
    reports = {path.stem: json.loads(path.read_bytes()) for path in args.reports}
    contexts = sorted({row["context"] for each in reports.values() for row in each["results"]})

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(
        ", ".join(sorted({f"{r['device']} ({r['backend']})" for r in reports.values()}))
    )
    for ax, phase in zip(figure.subplots(1, 2), ("decode", "prefill"), strict=True):
        for name, report in reports.items():
            speeds = {row["context"]: row[f"{phase}_tps"] for row in report["results"]}
            ax.semilogx(list(speeds), list(speeds.values()), marker="o", label=name)
        ax.set_xticks(contexts, [f"{context / 1024:g}K" for context in contexts])
        ax.minorticks_off()
        ax.set(title=phase.title(), xlabel="context (tokens)", ylabel="tokens a second")
        ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
        ax.grid(alpha=0.3)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.output)


if __name__ == "__main__":
    main()
