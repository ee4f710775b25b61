"""The tuner's findings as text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..backend.tuning import NEVER
from .rig import Workload
from .sample import Sample
from .search import Trial


def lines(
    sample: Sample,
    ceilings: tuple[float, float],
    times: Mapping[Workload, tuple[float, float]],
    trials: Sequence[Trial],
) -> Iterator[str]:
    bandwidth, flops = ceilings
    yield f"ceilings  {bandwidth / 1e9:,.0f} GB/s and {flops / 1e12:,.1f} TFLOP/s, as measured"
    yield "\nTokens a second, estimated for the whole model from those layers"
    yield f"{'':18}{'before':>9}{'after':>9}{'change':>8}{'limit':>9}"
    for workload, (before, after) in times.items():
        # A pass reads one token's weights at least, and multiplies every token by its own.
        least = max(
            sample.bytes_per_token / bandwidth, workload.tokens * sample.flops_per_token / flops
        )
        old, new, limit = (sample.share * workload.tokens / t for t in (before, after, least))
        yield f"{workload.name:18}{old:9,.1f}{new:9,.1f}{new / old - 1:+8.1%}{limit:9,.0f}"
    yield "\nChoices tried, each with its change in speed"
    yield from map(line_of, trials)


def line_of(trial: Trial) -> str:
    change = ", ".join(f"{f} {_spell(a)} -> {_spell(b)}" for f, (a, b) in trial.changes.items())
    gains = (f"{w.name} {math.expm1(gain):+.1%}" for w, gain in trial.gains.items())
    # A compiler's message goes on to name files.
    fault = re.sub(r"\S*/\S+", "...", trial.fault.strip().partition("\n")[0])[:200]
    return f"{trial.outcome:9}{change:40} {fault or ', '.join(gains)}"


def _spell(value: Any) -> str:
    return "never" if value == NEVER else str(value).replace(" ", "")
