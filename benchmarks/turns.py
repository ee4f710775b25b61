"""How soon the reply to a short turn starts, in a long conversation whose cache is in memory."""

from __future__ import annotations

import statistics
import time

import numpy as np
from subject import model_from, parser_for

from dsv4_mlx import Session


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--tokens", type=int, default=100, help="in each turn")
    args = parser.parse_args()
    model, random, waits = model_from(args), np.random.RandomState(0), []
    session = Session(model, None, draft=False)
    for count in [args.context, *[args.tokens] * 8]:
        prompt = session.tokens + random.randint(model.config.vocab_size, size=count).tolist()
        start = time.perf_counter()
        pieces = session.stream(prompt, max_tokens=8, progress=lambda *_: None)
        first, *_ = [time.perf_counter() - start for _ in pieces]
        waits.append(first)
    # The first short turn also compiles its kernels, which `chat` and `serve` do as they start.
    median, most = statistics.median(waits[2:]), max(waits[2:])
    print(f"The first token comes after {median:.3f} s (median), and {most:.3f} s at most.")


if __name__ == "__main__":
    main()
