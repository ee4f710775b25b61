"""Answer a prompt in the chat format. The demo model, which knows no chat, continues it instead."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from ..errors import Error
from ..text.corpus import decode_text, read_text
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
    parser.add_argument(
        "--schema", metavar="JSON_OR_FILE", help="a JSON schema that the answer must fit"
    )
    add_sampling_options(parser, max_tokens=200)
    add_session_options(parser)


def run(args: argparse.Namespace) -> None:
    text = decode_text(sys.stdin.buffer.read(), "The prompt") if args.prompt == "-" else args.prompt
    for image in args.image:
        decode_image(image)  # Before the model, which can take minutes to load.
    schema = None if args.schema is None else _read_schema(args.schema)
    session = session_from(args)
    raw = args.ignore_chat_template or args.model is None
    # Reasoning would come before the JSON, and stdout is for a program to parse.
    chat: dict[str, Any] = {} if raw or schema is None else {"enable_thinking": False}
    pieces = session.stream(
        text if raw else [{"role": "user", "content": text}],
        images=args.image,
        max_tokens=args.max_tokens,
        temp=args.temp,
        top_p=args.top_p,
        seed=args.seed,
        schema=schema,
        **chat,
    )
    with closing(pieces):
        for piece in pieces:
            print(piece.text, end="", flush=True)
    print()
    print(f"{session.stats} ({session.model.backend.name} backend)", file=sys.stderr)
    if schema is not None and piece.finish_reason == "length":
        raise Error(f"The JSON is cut short at {args.max_tokens} tokens. Raise --max-tokens.")


def _read_schema(given: str) -> Any:
    from ..engine.grammar import Schema

    inline = given.lstrip().startswith("{")
    try:
        schema = json.loads(given if inline else read_text(Path(given)))
    except (ValueError, RecursionError) as error:
        raise Error(f"{'--schema' if inline else given} is not JSON: {error}. Fix it.") from None
    Schema(schema, "schema")  # Refused now, and not once the model has loaded.
    return schema
