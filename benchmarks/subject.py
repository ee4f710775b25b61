"""The model that a benchmark measures, chosen with the flags of `dsv4 bench`."""

from __future__ import annotations

import argparse

import mlx.core as mx

import dsv4_mlx
from dsv4_mlx.cli.options import add_model_options, load_options
from dsv4_mlx.models import Model
from dsv4_mlx.weights.presets import PRESETS
from dsv4_mlx.weights.random import random_model


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_model_options(parser)
    parser.add_argument("--random", choices=list(PRESETS), help="random weights at full size")
    parser.add_argument("--layout", choices=["q2", "release"], default="q2", help="for --random")
    parser.add_argument(
        "--share-experts",
        action="store_true",
        help="for --random: all layers use one set of experts, so that it fits a smaller machine",
    )
    return parser


def model_from(args: argparse.Namespace) -> Model:
    if args.random and args.model:
        raise SystemExit("--model and --random each choose the model. Pass only one.")
    if args.random:
        options = {"dtype": args.dtype, "backend": args.backend}
        model = random_model(args.random, args.layout, share_experts=args.share_experts, **options)
    else:
        model = dsv4_mlx.load_model(args.model, **load_options(args))
    print(f"{mx.device_info().get('device_name', 'unknown device')}, backend {model.backend.name}")
    return model
