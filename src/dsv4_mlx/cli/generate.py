"""Continue a prompt."""

from __future__ import annotations

import argparse
import sys

import mlx.core as mx
from mlx_lm import stream_generate
from mlx_lm.sample_utils import make_sampler

from ..errors import Error
from .options import add_model_options, add_sampling_options, load_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--prompt", "-p", default="It was a fine morning, and", help="- for stdin")
    add_sampling_options(parser, max_tokens=200)


def run(args: argparse.Namespace) -> None:
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    model, tokenizer = load_from(args)
    if args.seed is not None:
        mx.random.seed(args.seed)
    tokens = [tokenizer.bos_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]
    sampler = make_sampler(temp=args.temp, top_p=args.top_p)
    for piece in stream_generate(model, tokenizer, tokens, args.max_tokens, sampler=sampler):
        print(piece.text, end="", flush=True)
    print()
    print(
        f"{piece.prompt_tokens} prompt tokens at {piece.prompt_tps:.0f}/s, "
        f"{piece.generation_tokens} generated at {piece.generation_tps:.1f}/s "
        f"({model.backend.name} backend)",
        file=sys.stderr,
    )


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"The prompt is not UTF-8 text ({error}). Save it as UTF-8.") from None
