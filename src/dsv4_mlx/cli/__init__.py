"""The `dsv4` command. Results go to stdout and progress to stderr."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from ..errors import Error

# Each is a module here, with `add_arguments(parser)` and `run(args)`. Only the one that is asked
# for is imported, so that `--help` is quick.
COMMANDS = {
    "generate": "continue a prompt",
    "chat": "talk with a model",
    "agent": "let a model read, edit and test the code in the current folder",
    "serve": "answer OpenAI's and Anthropic's APIs, for coding agents and other clients",
    "models": "list checkpoints to download, and which suit this machine",
    "info": "describe a checkpoint and whether it fits, without reading its weights",
    "convert": "write an MLX folder or a 2-bit GGUF",
    "eval": "measure perplexity, and divergence from a second checkpoint",
    "bench": "time prefill and decode",
    "tune": "time the kernels' choices on this GPU, and save the fastest",
    "doctor": "check every kernel on this machine, for a bug report",
    "mlx-lm": "run a command of mlx-lm, such as server or lora, on these models",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # transformers would otherwise advise installing PyTorch, which nothing here uses.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, and the terminal's encoding may lack it.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="dsv4", description="DeepSeek V4 on MLX.")
    if argv[:1] == ["--version"]:
        print(", ".join(f"{name} {version(name)}" for name in ("dsv4-mlx", "mlx", "mlx-lm")))
        return 0
    parser.add_argument("--version", action="store_true", help="show our version and MLX's")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary)
            if argv[:1] == [name]:
                module = import_module(f"{__name__}.{name.replace('-', '_')}")
                command.description = module.__doc__
                module.add_arguments(command)
                command.set_defaults(run=module.run)
        args = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(args.run(args) or 0)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Keep Python from complaining as it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (Error, OSError) as error:
        print(f"dsv4: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"dsv4: warning: {message}", file=sys.stderr)
