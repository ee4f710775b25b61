"""Time prefill over the second half of each context, then 64 decode steps, through mlx-lm."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

import dsv4_mlx

from ..bench.measure import measure
from ..bench.random import LAYOUTS, random_model
from ..config.presets import PRESETS
from ..errors import Error
from ..models import Model
from ..streaming.slots import Counters
from .options import DEMO_NOTICE, add_early_exit_option, add_model_options, load_options, number


def add_subject_options(parser: argparse.ArgumentParser) -> None:
    """The flags that choose the model to measure."""
    add_model_options(parser)
    parser.add_argument("--random", choices=list(PRESETS), help="random weights at full size")
    parser.add_argument("--layout", choices=list(LAYOUTS), default="q2", help="for --random")
    parser.add_argument(
        "--share-experts",
        action="store_true",
        help="for --random: all layers use one set of experts, so that it fits a smaller machine",
    )


def subject_from(args: argparse.Namespace) -> Model:
    if args.random and args.model:
        raise Error("--model and --random each choose the model. Pass only one.")
    if args.random and args.adapter_path:
        raise Error("--adapter-path needs the model that it was trained on. Pass --model.")
    if args.random and args.expert_cache_gb is not None:
        raise Error("--expert-cache-gb needs a file to stream the experts from. Pass --model.")
    if args.random:
        options = {"dtype": args.dtype, "backend": args.backend, "dense_bits": args.dense_bits}
        return random_model(args.random, args.layout, share_experts=args.share_experts, **options)
    if args.model is None:
        print(DEMO_NOTICE, file=sys.stderr)
    return dsv4_mlx.load_model(args.model, **load_options(args))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_subject_options(parser)
    add_early_exit_option(parser)
    parser.add_argument("--contexts", type=_contexts, default=[2048], help="such as 2048,32768")
    parser.add_argument(
        "--decode-only", action="store_true", help="fill the cache with random rows; no prefill"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def _contexts(text: str) -> list[int]:
    return [number(int, 4, 1 << 24)(part) for part in text.split(",")]


def run(args: argparse.Namespace) -> None:
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise Error(f"Cannot write {args.json}. Give --json a file in a folder that exists.")
    model = subject_from(args)
    model.early_exit = args.early_exit
    weights = {id(array): array.nbytes for _, array in tree_flatten(model.parameters())}
    shared = ", shared experts" if args.share_experts else ""
    report: dict[str, Any] = {
        "device": mx.device_info().get("device_name"),
        "commit": _commit(),
        "model": f"random {args.random}, {args.layout}{shared}" if args.random else args.model,
        "dense_bits": args.dense_bits,
        "backend": model.backend.name,
        "weight_bytes": sum(weights.values()),
        "expert_cache_bytes": model.streaming.nbytes if model.streaming else None,
        "fallbacks": [],
        "results": [],
    }
    print(f"{report['device']}, {report['backend']} backend, tokens a second")
    print(f"{'context':>9}{'prefill':>10}{'decode':>9}{'cache GB':>10}{'peak GB':>9}")
    for context in args.contexts:
        row = measure(model, context, prefill=not args.decode_only)
        print(
            f"{context:>9}{row['prefill_tps'] or '-':>10}{row['decode_tps']:>9}"
            f"{row['cache_bytes'] / 1e9:>10.2f}{row['peak_bytes'] / 1e9:>9.2f}",
            flush=True,
        )
        for phase in ("prefill", "decode") if model.streaming else ():
            if (reads := Counters(**row[f"{phase}_reads"])).hits + reads.misses:
                print(f"{'':>9}  {phase}: {reads}", flush=True)
        report["results"].append(row)
        report["fallbacks"] = [repr(op) for op in model.backend.fallbacks]
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _commit() -> str | None:
    """The commit of this checkout, or the one that pip installed from."""
    checkout = Path(dsv4_mlx.__file__).parents[2]
    try:
        if (checkout / ".git").exists() and (checkout / "kernels").is_dir():
            command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
            return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
        origin = json.loads(metadata.distribution("dsv4-mlx").read_text("direct_url.json") or "{}")
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
    return origin.get("vcs_info", {}).get("commit_id")
