"""The steering flags, which ds4's own spellings also reach."""

from __future__ import annotations

import argparse
import math
import os
from typing import Any

from ..errors import Error


class _InOrder(argparse.Action):
    """A scale belongs to the file before it, so the flags are kept in the order given."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.steering = [*args.steering, (self.const, value)]


def add_steering_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "steering", "A scale of 1 removes a direction, and one below 0 strengthens it."
    )
    for flag, kind, convert, metavar, text in (
        ("--steer", "file", str, "FILE", "a file of directions, ours or ds4's; may be repeated"),
        ("--steer-ffn", "ffn", float, "SCALE", "that file's scale on FFN outputs (default: 1)"),
        ("--steer-attn", "attn", float, "SCALE", "and on attention outputs (default: 0)"),
    ):
        group.add_argument(
            flag,
            f"--dir-steering-{kind}",
            action=_InOrder,
            dest="steering",
            default=[],
            const=kind,
            type=convert,
            metavar=metavar,
            help=text,
        )


def steering_of(args: argparse.Namespace) -> list[tuple[str, dict[str, float]]]:
    """Each file with its scales. It is checked here, since loading a model can take minutes."""
    files: list[tuple[str, dict[str, float]]] = []
    scales, flags = {"ffn": 1.0, "attn": 0.0}, getattr(args, "steering", [])
    for kind, value in flags:
        if kind == "file":
            scales = {"ffn": 1.0, "attn": 0.0} if files else scales
            files.append((value, scales))
            if not os.path.isfile(os.path.expanduser(value)):
                raise Error(f"There is no steering file {value}. Check the path.")
        elif math.isfinite(value):
            scales[kind] = value
        else:
            raise Error(f"--steer-{kind} is {value}. Give a finite number, such as 1 or -0.5.")
    if flags and not files:
        raise Error(f"--steer-{flags[0][0]} needs directions. Add --steer FILE.")
    return files


def apply_steering(model: Any, files: list[tuple[str, dict[str, float]]]) -> None:
    """For as long as the model lives."""
    from ..explore.directions import unit_directions
    from ..explore.steering import Steering

    for path, scales in files:
        if (steering := Steering(unit_directions(model, path), scales)).acts:
            model.hooks = model.hooks.plus(steering)
