"""Serve OpenAI's and Anthropic's APIs. The sampling flags are defaults for requests."""

from __future__ import annotations

import argparse
import logging
import os
import re
import signal
import sys
import warnings
from importlib.util import find_spec
from pathlib import PurePath

from ..backend.residency import KeepAlive
from ..errors import Error
from ..text import releases
from .chat_options import add_chat_options, chat_options, reply_length
from .options import add_model_options, add_sampling_options, number
from .sessions import add_session_options, session_from

_KEY_VARIABLE = "DSV4_API_KEY"
_ORIGIN = re.compile(r"(([a-z][a-z0-9+.-]*)://[a-z0-9_.:\[\]-]+)(/.*)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=number(int, 0, 65535), default=8080, help="0 for any")
    parser.add_argument("--api-key", help=f"require this key (default: ${_KEY_VARIABLE}, or none)")
    parser.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="URL",
        help="admit this web page, such as http://localhost:3000; may be repeated",
    )
    parser.add_argument(
        "--max-concurrency",
        type=number(int, 1, 64),
        default=8,
        help="replies that are generated at once (default: 8)",
    )
    parser.add_argument(
        "--max-queue", type=number(int, 0), default=32, help="requests that may wait (default: 32)"
    )
    parser.add_argument(
        "--max-context", type=number(int, 2), help="of prompt and reply (default: the model's)"
    )
    add_sampling_options(parser, max_tokens=200)
    add_chat_options(parser)
    add_session_options(parser)


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a page's origin. Name one, as in http://localhost:3000"
        )
    return match[1].removesuffix({"http": ":80", "https": ":443"}.get(match[2], ""))


def run(args: argparse.Namespace) -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "prometheus_client"))):
        raise Error("The server needs an extra. Run: pip install 'dsv4-mlx[serve]'")
    from ..serve.app import bind, serving
    from ..serve.guard import is_loopback
    from ..serve.settings import Settings

    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise Error("The API key is empty, or has spaces or other than ASCII. Choose another.")
    with bind(args.host, args.port) as bound:
        host, port = bound.getsockname()[:2]
        if key is None and not is_loopback(host):
            warnings.warn(f"Anyone who reaches {host} can call. Set {_KEY_VARIABLE}.", stacklevel=1)
        session = session_from(args)
        chat = chat_options(args, session.tokenizer)
        session._warm_up(args.max_concurrency)
        longest = session.model.config.max_position_embeddings
        settings = Settings(
            name=PurePath(args.model or "dsv4-demo").name or "dsv4",
            release=releases.named(chat["release"]),
            context=min(args.max_context or longest, longest),
            max_tokens=reply_length(args),
            sampling={"temp": args.temp, "top_p": args.top_p, "seed": args.seed},
            thinking=chat["enable_thinking"],
            effort=chat["reasoning_effort"],
            api_key=key,
            origins=tuple(args.allow_origin),
            max_concurrency=args.max_concurrency,
            max_queue=args.max_queue,
        )
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
        logging.getLogger("dsv4_mlx.serve").setLevel(logging.INFO)
        with serving(bound, session, settings) as worker:

            def stop(number: int, _: object) -> None:
                """Between steps, so that the cache is stored. A second signal is immediate."""
                worker.stop()
                signal.signal(number, before[number])

            before = {n: signal.getsignal(n) for n in map(int, (signal.SIGINT, signal.SIGTERM))}
            for signal_number in before:
                signal.signal(signal_number, stop)
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            print(f"Serving {settings.name} ({chat['release']} format) at {url}", file=sys.stderr)
            worker.run(idle=KeepAlive(session.model.backend).tick)
