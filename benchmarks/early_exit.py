"""V4.1's prefill with early exit against the full pass, through mlx-lm's generation loop.

The target is 1.7 times faster, at 32,768 tokens.
"""

from __future__ import annotations

import math
import time

import mlx.core as mx
from mlx_lm.generate import generate_step
from subject import model_from, parser_for

from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.models import Model
from dsv4_mlx.models.v41.early_exit import EARLY_EXITS


def seconds(model: Model, prompt: mx.array) -> tuple[float, float]:
    """Until the prompt is read, the decoder's tail included, and until the first token."""
    cache, times = model.make_cache(), [time.perf_counter()]

    def progress(done: int, total: int) -> None:
        if done == total - 1:
            model.catch_up(cache)
            times.append(time.perf_counter())

    options = {"max_tokens": 1, "prompt_cache": cache, "prompt_progress_callback": progress}
    next(generate_step(prompt, model, **options))
    times.append(time.perf_counter())
    mx.synchronize()
    return times[1] - times[0], times[2] - times[0]


def report(model: Model, tokens: int = 32768, rounds: int = 2) -> None:
    """Print the best times of each mode. The first round also builds the kernels."""
    prompt, before = Draw().integers(0, model.config.vocab_size, tokens), model.early_exit
    best = dict.fromkeys(EARLY_EXITS, (math.inf, math.inf))
    for mode in EARLY_EXITS * rounds:
        model.early_exit = mode
        best[mode] = min(best[mode], seconds(model, prompt))
    model.early_exit = before
    for mode, (read, first) in best.items():
        print(
            f"{mode:8} prefill {read:.2f} s, {tokens / read:.0f}/s, {best['off'][0] / read:.2f}x; "
            f"first token {first:.2f} s, {best['off'][1] / first:.2f}x"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    args = parser.parse_args()
    report(model_from(args), args.tokens)


if __name__ == "__main__":
    main()
