"""What a pass that verifies drafts costs, in plain decode steps.

A pass reads the last token and its drafts, waits for the picks, and trims every draft away, which
is the worst case. Plain decoding builds each step while the one before runs, and verifying cannot,
so the cost is also given against a pass of one token that waits too. The cache holds random rows.
The targets, for Flash, are 1.25 steps for 2 tokens (MTP) and 2 steps for 6 (DSpark).
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import islice

import mlx.core as mx
import numpy as np
from subject import model_from, parser_for

from dsv4_mlx.models import Model
from dsv4_mlx.runtime.bench import filled_cache
from dsv4_mlx.runtime.decoding import plain
from dsv4_mlx.runtime.sampling import Sampler
from dsv4_mlx.runtime.speculation import verify
from dsv4_mlx.runtime.timeline import Timeline

STEPS = 128
"""Every alignment with the compressors' groups, once."""


def report(
    model: Model, context: int = 4096, sizes: Sequence[int] = (2, 6), steps: int = STEPS
) -> dict[int, float]:
    """Print the times, and return the cost of each size of pass in plain steps."""

    def timeline() -> Timeline:
        return Timeline(filled_cache(model, context))

    step = _seconds(plain(model, timeline(), 0, Sampler()), steps)
    waited = _seconds(_passes(model, timeline(), 1), steps)
    print(f"context {context}: plain step {step * 1e3:.2f} ms, {waited * 1e3:.2f} ms if waited for")
    costs = {}
    for size in sizes:
        seconds = _seconds(_passes(model, timeline(), size), steps)
        costs[size] = seconds / step
        print(
            f"verifying {size} tokens: {seconds * 1e3:.2f} ms, {seconds / step:.2f} plain steps, "
            f"{seconds / waited:.2f} waited ones"
        )
    return costs


def _passes(model: Model, timeline: Timeline, size: int) -> Iterator[None]:
    # Unrelated tokens share fewer experts than real drafts do.
    random = np.random.RandomState(0)
    while True:
        token, *drafts = random.randint(model.config.vocab_size, size=size).tolist()
        verify(model, timeline, token, mx.array([drafts], mx.int32), Sampler())
        timeline.drop(size - 1)
        yield


def _seconds(work: Iterator[object], steps: int) -> float:
    """The mean time of a step, after as many untimed ones, which trace and build what it needs."""
    for _ in range(2):
        start = time.perf_counter()
        list(islice(work, steps))
        seconds = time.perf_counter() - start
    mx.synchronize()
    return seconds / steps


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 6], help="in each pass")
    parser.add_argument("--steps", type=int, default=STEPS, help="that are timed")
    args = parser.parse_args()
    report(model_from(args), args.context, args.tokens, args.steps)


if __name__ == "__main__":
    main()
