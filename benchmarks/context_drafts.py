"""What drafts from the context save on a text that repeats, and what they cost on ordinary text.

Each reply is generated without drafts and with them, and must come out the same. The two take turns
every few tokens, since a host's speed drifts by more than drafts cost.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from acceptance import PROMPTS

import dsv4_mlx
from dsv4_mlx.cli.options import add_model_options, load_from

REPEATING = " ".join(["I am sure you will be very glad to see you."] * 3)
TURN_TOKENS = 16


def in_turns(sessions: Sequence[dsv4_mlx.Session], prompt: str, **options: Any) -> list[Any]:
    """The figures of each session's reply to `prompt`. Reading the prompt is not timed."""
    streams, figures = [], list[Any](Counter() for _ in sessions)
    for session in sessions:
        session.generate(prompt, max_tokens=0)
        streams.append(session.stream(prompt, **options))
    for turn, done in enumerate(range(0, options["max_tokens"], TURN_TOKENS)):
        for stream, own in list(zip(streams, figures, strict=True))[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            while own["tokens"] < done + TURN_TOKENS and (piece := next(stream, None)):
                own.update(tokens=len(piece.tokens), passes=1)
            own["seconds"] += time.perf_counter() - began
    for session, stream, own in zip(sessions, streams, figures, strict=True):
        list(stream)
        own.update(drafted=session.stats.drafted, accepted=session.stats.accepted)
    if sessions[0].tokens != sessions[1].tokens:
        print(f"The replies to {prompt!r} differ.")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=64, help="generated from each prompt")
    parser.add_argument("--rounds", type=int, default=1, help="replies to each ordinary prompt")
    args = parser.parse_args()
    model, tokenizer = load_from(args)
    drafts = (False, "context")
    sessions = [dsv4_mlx.Session(model, tokenizer, draft=draft) for draft in drafts]
    texts = [("repeating", [REPEATING], 0), ("ordinary", [*PROMPTS] * args.rounds, 0.7)]
    for name, prompts, temp in texts:
        # The first pair of replies compiles and traces.
        _, *pairs = (
            in_turns(sessions, prompt, max_tokens=args.tokens, temp=temp, seed=seed)
            for seed, prompt in enumerate([prompts[0], *prompts])
        )
        plain, drafting = totals = [sum(each, Counter()) for each in zip(*pairs, strict=True)]
        for draft, total in zip(drafts, totals, strict=True):
            counts = ", ".join(f"{value:.5g} {key}" for key, value in total.items())
            print(f"{name}, draft={draft}: {counts}")
        print(
            f"{name}: drafts change the time by {drafting['seconds'] / plain['seconds'] - 1:+.1%}"
        )
        if len(pairs) > 1:
            spread = statistics.stdev(b["seconds"] / a["seconds"] for a, b in pairs)
            print(f"{name}: with a standard error of {spread / len(pairs) ** 0.5:.1%}", flush=True)


if __name__ == "__main__":
    main()
