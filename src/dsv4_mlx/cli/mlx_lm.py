"""Run one of mlx-lm's own commands with this package's models registered.

Its `--model` may also be a GGUF file or a name from `dsv4 models`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial, update_wrapper
from typing import Any

import dsv4_mlx

from ..errors import Error

# These save the model that they load, and copy files from beside its config.json.
_WRITERS = ("awq", "convert", "dwq", "dynamic_quant", "fuse", "gptq")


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
    from mlx_lm import cli, utils

    from ..compat.registration import register

    register()
    load = partial(_safetensors_only, args.command) if args.command in _WRITERS else _load
    sharded_load = partial(_safetensors_only, "sharded_load")
    before, sys.argv = sys.argv, [f"dsv4 mlx-lm {args.command}", args.command, *args.arguments]
    try:
        with _wrapped(utils.load, load), _wrapped(utils.sharded_load, sharded_load):
            cli.main()
    except (ValueError, ImportError) as error:
        # This is how mlx-lm reports a wrong argument, or an optional package that is missing.
        raise Error(f"mlx-lm {args.command}: {error}") from error
    finally:
        sys.argv = before


@contextmanager
def _wrapped(stock: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Put `partial(wrapper, stock)` in each of mlx-lm's modules that has imported `stock`."""
    from ..compat.wrapping import replace

    replace(stock, ours := update_wrapper(partial(wrapper, stock), stock))
    try:
        yield
    finally:
        replace(ours, stock)


def _load(stock: Callable[..., Any], source: Any, *args: Any, **options: Any) -> Any:
    """`mlx_lm.load`, which hands what it cannot read, or cannot hold, to `dsv4_mlx.load`."""
    from ..checkpoint.sources import needs_our_loader

    if not (needs_our_loader(source) or _too_large(source, options.get("revision"))):
        return stock(source, *args, **options)
    settings = options.get("tokenizer_config") or {}
    if settings.get("chat_template"):
        raise Error(f"{source} is always used with DeepSeek's chat format. Drop --chat-template.")
    shared = {key: options[key] for key in ("adapter_path", "lazy", "revision") if key in options}
    model, tokenizer = dsv4_mlx.load(source, **shared)
    if settings.get("eos_token"):
        tokenizer.add_eos_token(settings["eos_token"])
    config = asdict(model.config) | {"model_type": model.config.model_type}
    return (model, tokenizer, config) if options.get("return_config") else (model, tokenizer)


def _too_large(source: Any, revision: str | None) -> bool:
    """Whether it is one of our models, and does not fit in memory whole."""
    from ..checkpoint import build, memory
    from ..checkpoint.checkpoint import open_checkpoint
    from ..checkpoint.sources import locate
    from ..streaming.budget import Budget

    try:
        model, entries = build.skeleton(open_checkpoint(*locate(source, revision)))
    except Error:
        return False  # mlx-lm has other models, and its own errors.
    return not Budget(str(source), model, entries).needs.fits(memory.capacity().nbytes)


def _safetensors_only(
    what: str, stock: Callable[..., Any], source: Any, *args: Any, **options: Any
) -> Any:
    from ..checkpoint.sources import needs_our_loader

    if needs_our_loader(source):
        keep = " Other commands take an unfused adapter with --adapter-path." * (what == "fuse")
        raise Error(
            f"mlx-lm's {what} cannot use {source}: it takes no GGUF and no short name. "
            f"Give a folder of safetensors files, or the hub id of one.{keep}"
        )
    return stock(source, *args, **options)
