"""Flags that `chat` and `serve` share."""

from __future__ import annotations

import argparse
from typing import Any

from ..text import releases
from ..text.chat import release_of


def effort(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    """Call after `add_sampling_options`: it sets their defaults to those DeepSeek recommends."""
    parser.set_defaults(max_tokens=None, temp=1.0, top_p=1.0)
    parser.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="reason before answering (default: on, but off for the demo)",
    )
    parser.add_argument(
        "--reasoning-effort", type=effort, help="low, high or max (default: the release's own)"
    )
    parser.add_argument(
        "--chat-format",
        choices=releases.RELEASES,
        help="the release whose prompts to write (default: judged from the checkpoint)",
    )


def chat_options(args: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """The flags as options of `encode_chat`."""
    release = releases.named(args.chat_format) if args.chat_format else release_of(tokenizer)
    release.effort_text(args.reasoning_effort)
    # The demo was never taught to end its reasoning, so it would never get to an answer.
    usual = args.model is not None or args.reasoning_effort is not None
    return {
        "release": release.name,
        "enable_thinking": usual if args.thinking is None else args.thinking,
        "reasoning_effort": args.reasoning_effort,
    }


def reply_length(args: argparse.Namespace) -> int:
    """The default leaves room for long reasoning. The demo's is short: it would fill any limit."""
    return args.max_tokens or (200 if args.model is None else 32768)
