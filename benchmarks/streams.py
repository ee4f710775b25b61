"""Total decode speed of several streams against one, through mlx-lm's batch generator.

The target is three times, for 8 streams of Flash.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator
from subject import model_from, parser_for

from dsv4_mlx.models import Model

WARM_UP = 16
"""Decode steps before the clock starts. The first of them traces the step and checks kernels."""


def decode_speed(model: Model, streams: int, prompt: int, steps: int) -> float:
    """Tokens a second, over all streams."""
    random = np.random.RandomState(0)
    generator = BatchGenerator(
        model,
        max_tokens=2 * (WARM_UP + steps),
        completion_batch_size=streams,
        prefill_batch_size=streams,
    )
    # Ragged, so that the streams complete their groups in different steps, as real ones do.
    lengths = range(prompt, prompt + streams)
    generator.insert([random.randint(model.config.vocab_size, size=n).tolist() for n in lengths])
    for _ in range(WARM_UP):
        generator.next_generated()
    start = time.perf_counter()
    tokens = sum(len(generator.next_generated()) for _ in range(steps))
    seconds = time.perf_counter() - start
    generator.close()
    mx.synchronize(generator.stream)
    return tokens / seconds


def report(
    model: Model, streams: Sequence[int] = (1, 8), prompt: int = 256, steps: int = 128
) -> dict[int, float]:
    """Print the total speed for each number of streams, and return it."""
    speeds = {}
    for count in streams:
        # Once untimed, so that every kernel that these steps need has been built.
        decode_speed(model, count, prompt, steps)
        speed = speeds[count] = decode_speed(model, count, prompt, steps)
        print(f"{count:3} streams: {speed:7.1f} tokens/s in all, {speed / speeds[streams[0]]:.2f}x")
    return speeds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=128, help="decode steps that are timed")
    args = parser.parse_args()
    report(model_from(args), args.streams, args.prompt, args.steps)


if __name__ == "__main__":
    main()
