"""Answer a prompt in the chat format. The demo model, which knows no chat, continues it instead."""

from __future__ import annotations

import argparse
import sys
from contextlib import closing

from ..text.corpus import decode_text
from ..text.images import decode_image
from .options import add_model_options, add_sampling_options
from .sessions import add_session_options, session_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--prompt", "-p", default="It was a fine morning, and", help="- for stdin")
    parser.add_argument(
        "--ignore-chat-template", action="store_true", help="continue the prompt as raw text"
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="for V4.1; may be repeated"
    )
    add_sampling_options(parser, max_tokens=200)
    add_session_options(parser)


def run(args: argparse.Namespace) -> None:
    text = decode_text(sys.stdin.buffer.read(), "The prompt") if args.prompt == "-" else args.prompt
    for image in args.image:
        decode_image(image)  # Before the model, which can take minutes to load.
    session = session_from(args)
    raw = args.ignore_chat_template or args.model is None
    pieces = session.stream(
        text if raw else [{"role": "user", "content": text}],
        images=args.image,
        max_tokens=args.max_tokens,
        temp=args.temp,
        top_p=args.top_p,
        seed=args.seed,
    )
    with closing(pieces):
        for piece in pieces:
            print(piece.text, end="", flush=True)
    print()
    print(f"{session.stats} ({session.model.backend.name} backend)", file=sys.stderr)
