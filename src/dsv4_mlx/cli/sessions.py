"""The flags of the commands that generate through a `Session`."""

from __future__ import annotations

import argparse
from typing import Any

from ..checkpoint import drafters
from ..engine.disk_cache import DiskCache
from ..engine.session import CACHE_BYTES, Session
from .options import add_early_exit_option, load_from, number
from .steering import add_steering_options, apply_steering, steering_of


def add_session_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", help="keep caches in this folder, for later runs")
    parser.add_argument(
        "--cache-gb",
        type=number(float, 0, 1e9),
        default=CACHE_BYTES / 1e9,
        help="the most that they may take (default: %(default)g)",
    )
    drafting = parser.add_mutually_exclusive_group()
    drafting.add_argument(
        "--draft-model",
        dest="draft",
        metavar="DRAFTER",
        help="an MTP or DSpark file or folder, or `context` to draft only from the conversation "
        "(default: from the conversation, and with the model's own drafter if it has one)",
    )
    drafting.add_argument("--no-draft", dest="draft", action="store_false", help="never draft")
    parser.set_defaults(draft="auto")
    add_early_exit_option(parser)
    add_steering_options(parser)


def session_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "cache_dir": args.cache_dir,
        "cache_bytes": int(args.cache_gb * 1e9),
        "draft": args.draft,
    }


def session_from(args: argparse.Namespace) -> Session:
    """The session that the flags of `add_model_options` and `add_session_options` ask for."""
    # Every path first, since loading can take minutes.
    steering, options = steering_of(args), session_options(args)
    if args.cache_dir is not None:
        DiskCache(args.cache_dir, options["cache_bytes"])
    if args.draft not in ("auto", "context", False):
        drafters.find(args.draft)
    model, tokenizer = load_from(args)
    model.early_exit = args.early_exit
    apply_steering(model, steering)
    return Session(model, tokenizer, **options)
