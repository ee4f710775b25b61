"""What `chat` and `serve` spend on preparing kernels, and how long first tokens take after that.

Run it twice: the first run on a machine compiles and checks each kernel, and later ones do not.
"""

from __future__ import annotations

import time

import numpy as np
from subject import model_from, parser_for

from dsv4_mlx import Session
from dsv4_mlx.engine.warm_up import warm_up
from dsv4_mlx.models import Model

LENGTHS = (*range(1, 21), 100, 5000)


def prepare(model: Model) -> None:
    if (target := model.backend.target) is None:
        raise SystemExit("There is no GPU, so no kernel is prepared.")
    start = time.perf_counter()
    warm_up(model)
    print(f"{len(target.verdicts)} variants prepared in {time.perf_counter() - start:.1f} s")


def first_tokens(model: Model) -> None:
    session, random, seconds = Session(model, None, draft=False), np.random.RandomState(0), {}
    known = len(verdicts := model.backend.target.verdicts)
    for length in LENGTHS:
        prompt, start = random.randint(model.config.vocab_size, size=length), time.perf_counter()
        for _ in session.stream(prompt, max_tokens=8, progress=lambda *_: None):
            seconds.setdefault(length, time.perf_counter() - start)
    short = max(seconds[length] for length in LENGTHS[:-2])
    print(
        f"First token: at most {short:.2f} s after 1 to 20 tokens, {seconds[100]:.2f} s after 100, "
        f"{seconds[5000]:.2f} s after 5,000. New variants: {len(verdicts) - known}"
    )


def main() -> None:
    model = model_from(parser_for(__doc__).parse_args())
    prepare(model)
    first_tokens(model)


if __name__ == "__main__":
    main()
