"""What a pass that verifies drafts costs, in plain decode steps.

A pass reads the last token and its drafts, waits for the picks, and trims every draft away, which
is the worst case. Plain decoding builds each step while the one before runs, and verifying cannot,
so the cost is also given against a pass of one token that waits too. The cache holds random rows.
The targets, for Flash, are 2 steps for 8 tokens and 3 steps for 16.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import islice

import mlx.core as mx
import numpy as np
from subject import model_from, parser_for

from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.engine.batch import Batch
from dsv4_mlx.engine.decoding import DecodeLoop
from dsv4_mlx.engine.generation import Generation
from dsv4_mlx.engine.picker import Picker, pick
from dsv4_mlx.engine.prompts import Encoded
from dsv4_mlx.engine.reply import Reply
from dsv4_mlx.engine.sampler import Sampler
from dsv4_mlx.engine.sequence import CachedSequence
from dsv4_mlx.models import Model

STEPS = 128
"""Every alignment with the compressors' groups, once."""
ROUNDS = 3


def report(
    model: Model, context: int = 4096, sizes: Sequence[int] = (2, 6), steps: int = STEPS
) -> None:
    works: list[Iterator[object]] = [
        _steps(model, CachedSequence(filled_cache(model, context))),
        *(
            _passes(model, CachedSequence(filled_cache(model, context)), size)
            for size in (1, *sizes)
        ),
    ]
    # In turns, since the host's speed drifts. The first round traces and builds what is needed.
    rounds = [[_seconds(work, steps) for work in works] for _ in range(1 + ROUNDS)]
    step, waited, *passes = np.median(rounds[1:], axis=0)
    print(f"context {context}: plain step {step * 1e3:.2f} ms, {waited * 1e3:.2f} ms if waited for")
    for size, seconds in zip(sizes, passes, strict=True):
        print(
            f"verifying {size} tokens: {seconds * 1e3:.2f} ms, {seconds / step:.2f} plain steps, "
            f"{seconds / waited:.2f} waited ones"
        )


def _steps(model: Model, sequence: CachedSequence) -> Iterator[None]:
    prompt, loop = np.zeros(sequence.length + 1, np.int32), DecodeLoop(model, None)
    reply = Reply(None, (), model.config.max_position_embeddings)
    generation = Generation(model, None, Encoded(prompt), Picker(prompt, Sampler()), reply)
    generation.start_from(sequence)
    loop.join(generation)
    while True:
        loop.step()
        yield


def _passes(model: Model, sequence: CachedSequence, size: int) -> Iterator[None]:
    # Unrelated tokens share fewer experts than real drafts do.
    random, batch = np.random.RandomState(0), Batch(model)
    picker = Picker(np.zeros(sequence.length, np.int32), Sampler())
    batch.join(sequence)
    while True:
        tokens = mx.array([random.randint(model.config.vocab_size, size=size).tolist()], mx.int32)
        pick([picker], batch.read(tokens, keep_hidden=True)).read(0)
        batch.trim([size - 1])
        yield


def _seconds(work: Iterator[object], steps: int) -> float:
    start = time.perf_counter()
    list(islice(work, steps))
    mx.synchronize()
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2, 6], help="in each pass")
    parser.add_argument("--steps", type=int, default=STEPS, help="in each round")
    args = parser.parse_args()
    report(model_from(args), args.context, args.tokens, args.steps)


if __name__ == "__main__":
    main()
