"""Describe a checkpoint and whether it fits this machine, without reading its weights."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from ..checkpoint.build import activation_dtype
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.sources import locate
from ..checkpoint.summary import summarise
from ..errors import Error
from ..progress import amount
from .options import add_dense_bits_option, number

_CONTEXT = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "source",
        nargs="?",
        metavar="MODEL",
        help="a folder, a .gguf file or a hub id (default: the demo)",
    )
    source.add_argument("--model", help="the same as MODEL")
    parser.add_argument("--revision", help="a branch, tag or commit of a hub model")
    parser.add_argument(
        "--context", type=number(int, 1), help=f"tokens to size the cache for (default: {_CONTEXT})"
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="of activations")
    add_dense_bits_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, sizes in bytes")


def run(args: argparse.Namespace) -> None:
    source = args.model if args.source is None else args.source
    checkpoint = open_checkpoint(*locate(source, args.revision))
    limit = checkpoint.config.max_position_embeddings
    if args.context is not None and args.context > limit:
        raise Error(f"This model reads at most {limit:,} tokens. Pass a smaller --context.")
    facts = summarise(
        checkpoint,
        args.context or min(_CONTEXT, limit),
        activation_dtype(args.dtype),
        args.dense_bits,
    )
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        print("\n".join(f"{title:<10}{text}" for title, text in _lines(facts)))


def _lines(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    count, layers = facts["parameters"], facts["layers"]
    size = f"{count / 1e9:,.1f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"
    yield "Model", facts["model"]
    yield "Variant", f"{facts['variant']}; {size} parameters"
    yield "Layout", facts["layout"]
    yield "Drafter", {"MTP": "MTP", "DSpark": "DSpark (not loaded)", None: "none"}[facts["drafter"]]
    yield "Layers", f"{len(layers)}, each with a window of {facts['window']} tokens"
    for kind, numbers in _kinds(layers, facts["index_topk"]):
        yield "", f"  {kind:<24}{_spell(numbers)}"
    hashed = sum(layer["router"] == "hash" for layer in layers)
    routing = f"by token id in the first {hashed} layers, then by score" if hashed else "by score"
    yield "Experts", f"{facts['experts_per_token']} of {facts['experts']}, {routing}"
    yield "Weights", amount(facts["weight_bytes"])
    for part, types in sorted(facts["types"].items(), key=lambda item: -sum(item[1].values())):
        yield "", f"  {part:<24}{amount(sum(types.values())):>9}  {', '.join(types)}"
    yield "Decode", f"reads {amount(facts['weight_bytes_per_token'])} of weights a token"
    if numbers := [n for n, layer in enumerate(layers) if layer["engram"]]:
        size = amount(facts["engram_bytes"])
        yield "Engram", f"{size} of tables that stay on disk, for layers {_spell(numbers)}"
    rate = f"{facts['cache_bytes_per_token']:,.0f} bytes a token"
    yield "Cache", f"{amount(facts['cache_bytes'])} for {facts['context']:,} tokens ({rate})"
    yield "Machine", f"{amount(facts['available_bytes'])} ({facts['available_is']})"
    spare = facts["available_bytes"] - facts["total_bytes"]
    if facts["fits"]:
        yield "Fits", f"yes, leaving {amount(spare)} to work in"
    elif facts["longest_context"]:
        yield "Fits", f"no; at most {facts['longest_context']:,} tokens of context would"
    else:
        yield "Fits", f"no, by {amount(-spare)}"


def _kinds(layers: list[dict[str, Any]], picks: int) -> Iterator[tuple[str, list[int]]]:
    for ratio in sorted({layer["ratio"] for layer in layers}):
        numbers = [n for n, layer in enumerate(layers) if layer["ratio"] == ratio]
        rows = f"best {picks}" if layers[numbers[0]]["indexed"] else "all"
        yield f"ratio {ratio}, {rows} rows" if ratio else "window only", numbers
    if any(layer["ratio"] and not layer["compresses"] for layer in layers):
        for key, kind in {"compresses": "make the shared rows", "indexed": "pick rows"}.items():
            yield kind, [n for n, layer in enumerate(layers) if layer[key]]


def _spell(numbers: list[int]) -> str:
    """`2, 4, ..., 42` where the numbers are evenly spaced."""
    for start in range(len(numbers) - 4):
        tail = numbers[start:]
        if tail == list(range(tail[0], tail[-1] + 1, tail[1] - tail[0])):
            return ", ".join(map(str, [*numbers[: start + 2], "...", tail[-1]]))
    return ", ".join(map(str, numbers))
