"""What drafts from the context save on a text that repeats, and what they cost on ordinary text.

Each reply is generated without drafts and with them, in turns, and must come out the same. The
processor's time is given beside the clock's, since other programs disturb it less.
"""

from __future__ import annotations

import argparse
import time
from collections import Counter
from typing import Any

from acceptance import PROMPTS

import dsv4_mlx
from dsv4_mlx.cli.options import add_model_options, load_from

REPEATING = " ".join(["I am sure you will be very glad to see you."] * 3)


def run(session: dsv4_mlx.Session, prompt: str, **options: Any) -> tuple[list[int], dict[str, Any]]:
    session.generate(prompt, max_tokens=0)
    clock, processor = time.perf_counter(), time.process_time()
    pieces = list(session.stream(prompt, **options))
    return session.tokens, {
        "tokens": session.stats.generated_tokens,
        "passes": len(pieces),
        "drafted": session.stats.drafted,
        "accepted": session.stats.accepted,
        "seconds": time.perf_counter() - clock,
        "processor seconds": time.process_time() - processor,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=64, help="generated from each prompt")
    args = parser.parse_args()
    model, tokenizer = load_from(args)
    sessions = {d: dsv4_mlx.Session(model, tokenizer, draft=d) for d in (False, "context")}
    sessions["context"].generate(REPEATING, max_tokens=32)  # Compiles and traces.
    for name, prompts, temp in [("repeating", [REPEATING], 0), ("ordinary", PROMPTS[:4], 0.7)]:
        totals: dict[object, Counter[str]] = {draft: Counter() for draft in sessions}
        for seed, prompt in enumerate(prompts):
            replies = []
            for draft in list(sessions)[:: -1 if seed % 2 else 1]:
                options = {"max_tokens": args.tokens, "temp": temp, "seed": seed}
                tokens, figures = run(sessions[draft], prompt, **options)
                replies.append(tokens)
                totals[draft].update(figures)
            if replies[0] != replies[1]:
                print(f"The replies to {prompt!r} differ.")
        for draft, total in totals.items():
            counts = ", ".join(f"{value:.4g} {key}" for key, value in total.items())
            print(f"{name}, draft={draft}: {counts}", flush=True)


if __name__ == "__main__":
    main()
