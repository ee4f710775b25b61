"""Run one of mlx-lm's own commands, unchanged, with this package's models registered."""

from __future__ import annotations

import argparse
import sys

from ..errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", metavar="COMMAND", help="generate, chat, server, cache_prompt, lora, fuse, ..."
    )
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="...",
        help="passed on; `dsv4 mlx-lm COMMAND --help` lists them",
    )


def run(args: argparse.Namespace) -> None:
    from mlx_lm import cli

    from ..compat.registration import register

    register()
    before, sys.argv = sys.argv, [f"dsv4 mlx-lm {args.command}", args.command, *args.arguments]
    try:
        cli.main()
    except (ValueError, ImportError) as error:
        # This is how mlx-lm reports a wrong argument, or an optional package that is missing.
        raise Error(f"mlx-lm {args.command}: {error}") from error
    finally:
        sys.argv = before
