"""How many of the checkpoint's own drafts are accepted, greedily and when sampling."""

from __future__ import annotations

import argparse

import dsv4_mlx
from dsv4_mlx.cli.options import add_model_options, load_from

PROMPTS = (
    "It was a fine morning, and",
    "The letter came on Tuesday, and",
    '"I cannot believe it," said',
    "When the carriage stopped at the door,",
    "The little priest looked at the knife, and",
    "Nobody in the village knew why",
    "Her father had always said that",
    "After dinner the gentlemen",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--tokens", type=int, default=64, help="generated from each prompt")
    args = parser.parse_args()
    session = dsv4_mlx.Session(*load_from(args), draft=True)
    session._lookup = False  # The head's drafts alone.
    for temp in (0.0, 0.7):
        drafted = accepted = 0
        for seed, prompt in enumerate(PROMPTS):
            session.generate(prompt, max_tokens=args.tokens, temp=temp, seed=seed)
            drafted, accepted = drafted + session.stats.drafted, accepted + session.stats.accepted
        print(f"temperature {temp}: {accepted} of {drafted} accepted, {accepted / drafted:.0%}")


if __name__ == "__main__":
    main()
