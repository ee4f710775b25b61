"""Flags that several commands share."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable
from typing import Any

import dsv4_mlx

from ..backend import BACKENDS
from ..checkpoint import dense_bits
from ..models.base import EARLY_EXITS

DEMO_NOTICE = (
    "This is the built-in demo model, a toy trained on a few old novels. For the real one, pass "
    "--model flash-q2 (87 GB) or --model deepseek-ai/DeepSeek-V4-Flash-0731 (167 GB). "
    "`dsv4 models` lists others, and says which suit this machine."
)


def number(kind: Callable[[str], Any], least: float, most: float = math.inf) -> Callable[..., Any]:
    """An argparse type for a finite number in a range."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most or value == math.inf:
            noun = "a whole number" if kind is int else "a number"
            bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {bounds}")
        return value

    return parse


def add_model_options(parser: argparse.ArgumentParser, *, adapter: bool = True) -> None:
    parser.add_argument(
        "--model",
        help="a name from `dsv4 models`, a folder, a .gguf file or a hub id (default: the demo)",
    )
    if adapter:
        parser.add_argument("--adapter-path", help="a LoRA adapter's folder, as mlx-lm writes it")
    add_expert_cache_option(parser)
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        help="of activations (default: bfloat16 on a GPU, float32 on the CPU)",
    )
    add_dense_bits_option(parser)


def add_dense_bits_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dense-bits",
        type=int,
        choices=dense_bits.CHOICES,
        help="round attention and shared experts on loading, so that a token reads less; lossy",
    )


def add_expert_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--expert-cache-gb",
        type=number(float, 0, 1e6),
        metavar="GB",
        help="stream the routed experts from disk, keeping this much of them in memory "
        "(default: stream only if they do not fit)",
    )


def add_early_exit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--early-exit",
        choices=EARLY_EXITS,
        default="exact",
        help="how V4.1's decoder skips most of a prompt; bounded is an approximation",
    )


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "dtype": args.dtype,
        "backend": args.backend,
        "revision": args.revision,
        "dense_bits": args.dense_bits,
        "adapter_path": args.adapter_path,
        "expert_cache_gb": args.expert_cache_gb,
    }


def load_from(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and tokenizer that the flags of `add_model_options` ask for."""
    if args.model is None:
        print(DEMO_NOTICE, file=sys.stderr)
    return dsv4_mlx.load(args.model, **load_options(args))


def add_sampling_options(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    parser.add_argument("--max-tokens", "-m", type=number(int, 1), default=max_tokens)
    parser.add_argument("--temp", type=number(float, 0), default=0.7, help="0 is greedy")
    parser.add_argument("--top-p", type=number(float, 0, 1), default=0.95)
    parser.add_argument("--seed", type=number(int, 0, 2**63 - 1))
