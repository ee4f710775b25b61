"""The model that a benchmark measures, chosen with the flags of `dsv4 bench`."""

from __future__ import annotations

import argparse

import mlx.core as mx

from dsv4_mlx import Error
from dsv4_mlx.cli.bench import add_subject_options, subject_from
from dsv4_mlx.models import Model


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_subject_options(parser)
    return parser


def model_from(args: argparse.Namespace) -> Model:
    try:
        model = subject_from(args)
    except Error as error:
        raise SystemExit(str(error)) from None
    print(f"{mx.device_info().get('device_name', 'unknown device')}, backend {model.backend.name}")
    return model
