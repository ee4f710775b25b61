"""The time to V4.1's first token with early exit, against the full pass.

The target is 1.7 times faster, at 32,768 tokens.
"""

from __future__ import annotations

import time

import mlx.core as mx
from mlx_lm.generate import generate_step
from subject import model_from, parser_for

from dsv4_mlx.models import Model
from dsv4_mlx.models.split import EARLY_EXITS
from dsv4_mlx.ops.examples import Draw


def report(model: Model, tokens: int = 32768, rounds: int = 2) -> dict[str, float]:
    """Print and return the best time of each mode. The first round also builds the kernels."""
    prompt, before = Draw().integers(0, model.config.vocab_size, tokens), model.early_exit
    times = dict.fromkeys(EARLY_EXITS, float("inf"))
    for mode in EARLY_EXITS * rounds:
        model.early_exit, start = mode, time.perf_counter()
        next(generate_step(prompt, model, max_tokens=1))
        times[mode] = min(times[mode], time.perf_counter() - start)
        mx.synchronize()
    model.early_exit = before
    for mode, seconds in times.items():
        print(f"{mode:8}{seconds:7.2f} s{tokens / seconds:8.0f}/s{times['off'] / seconds:6.2f}x")
    return times


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()
    report(model_from(args), args.tokens)


if __name__ == "__main__":
    main()
