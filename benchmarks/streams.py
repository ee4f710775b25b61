"""Total decode speed of several streams against one, through mlx-lm's batch generator.

The weights are random, at Flash's real shapes in the `q2` layout.
"""

from __future__ import annotations

import argparse
import time

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator

from dsv4_mlx.models import Model
from dsv4_mlx.weights.random import random_model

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=128, help="decode steps that are timed")
    parser.add_argument(
        "--share-experts",
        action="store_true",
        help="give every layer the same experts: as many bytes are read, in far less memory",
    )
    args = parser.parse_args()
    model = random_model("flash", "q2", share_experts=args.share_experts)
    print(f"{mx.device_info().get('device_name', 'unknown device')}, backend {model.backend.name}")
    first = None
    for streams in args.streams:
        # Once untimed, so that every kernel that these steps need has been built.
        decode_speed(model, streams, args.prompt, args.steps)
        speed = decode_speed(model, streams, args.prompt, args.steps)
        first = first or speed
        print(f"{streams:3} streams: {speed:7.1f} tokens/s in all, {speed / first:.2f}x")


if __name__ == "__main__":
    main()
