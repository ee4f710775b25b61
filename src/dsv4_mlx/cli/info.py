"""Describe a checkpoint and how it would run on this machine, without reading its weights."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from ..checkpoint.build import activation_dtype, skeleton
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.sources import locate
from ..checkpoint.summary import summarise
from ..errors import Error
from ..progress import amount
from ..streaming.forecast import forecast
from .options import add_dense_bits_option, add_expert_cache_option, number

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
    add_expert_cache_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, sizes in bytes")


def run(args: argparse.Namespace) -> None:
    source = args.model if args.source is None else args.source
    checkpoint = open_checkpoint(*locate(source, args.revision))
    limit = checkpoint.config.max_position_embeddings
    if args.context is not None and args.context > limit:
        raise Error(f"This model reads at most {limit:,} tokens. Pass a smaller --context.")
    outline = skeleton(checkpoint, dtype=activation_dtype(args.dtype), dense_bits=args.dense_bits)
    facts = summarise(checkpoint, *outline, args.context or min(_CONTEXT, limit))
    facts |= forecast(checkpoint, *outline, args.expert_cache_gb)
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
    yield from _how_it_runs(facts)


def _how_it_runs(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if facts["runs"] == "no":
        least = amount(facts["least_bytes"])
        yield "Runs", f"not at all: it needs {least} even with its experts streamed from disk"
        yield "", facts["advice"]
        return
    yield "Runs", _placement(facts["expert_cache_bytes"], facts["expert_bytes"])
    if facts["runs"] == "resident" and not facts["fits"]:
        yield "", "For a longer context, make room by streaming experts with --expert-cache-gb."
    if estimate := facts["estimate"]:
        rate, bound = estimate["decode_tps"], estimate["memory_bytes_per_second"]
        tokens = f"{'about' if bound else 'at most'} {rate:.{0 if rate >= 10 else 1}f} tokens"
        disk = f"a disk measured at {amount(estimate['disk_bytes_per_second'])}/s"
        yield "Estimate", f"{tokens} a second, from {disk} and {estimate['hit_rate']:.0%} hits"
    if raised := facts["wired_limit"]:
        yield "Limit", f"`{raised['command']}` gives the GPU {amount(raised['available_bytes'])}"
        then = _placement(raised["expert_cache_bytes"], facts["expert_bytes"])
        yield "", f"until the next restart. It would then run {then}"


def _placement(kept: int | None, experts: int) -> str:
    if kept is None:
        return "resident, with all its weights in memory"
    return f"streamed from disk, keeping {amount(kept)} of {amount(experts)} of experts"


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
