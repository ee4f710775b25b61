"""Write a checkpoint as an MLX folder, lossless or with smaller experts, or as a 2-bit GGUF.

A conversion that was stopped resumes when the same command is run again.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..backend import BACKENDS, open_backend
from ..bench.scoring import windows_for
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.sources import fetch, locate
from ..convert import to_gguf
from ..convert.convert import Recipe, check_source, convert
from ..convert.output import check_destination
from ..errors import Error
from ..loading import tokenizer_of
from ..progress import amount
from ..text.corpus import read_text
from .options import number

_CALIBRATION_WINDOW = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--hf-path", help="the source: a folder or a hub id (default: the demo)")
    add("--revision", help="a branch, tag or commit of a hub model")
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--mlx-path", type=Path, help="the folder to write; new or empty")
    where(
        "--gguf-path",
        type=Path,
        help="or a new GGUF file, with the routed experts in IQ2_XXS and Q2_K (V4 only)",
    )
    add(
        "--q-bits",
        type=int,
        choices=[2, 3, 4],
        help="of the routed experts; all else is untouched (default: lossless)",
    )
    add("--q-group-size", type=int, choices=[32, 64, 128], help="weights per scale (default: 64)")
    add(
        "--calibrate",
        type=Path,
        metavar="TEXT",
        help="a text file; rounding errors are weighted by each expert's inputs on it",
    )
    add(
        "--max-tokens",
        type=number(int, 1),
        default=65536,
        help="of TEXT to read (default: %(default)s)",
    )
    add("--backend", choices=BACKENDS, default="auto", help="for calibration")


def run(args: argparse.Namespace) -> None:
    if args.gguf_path and (args.q_bits or args.q_group_size):
        flag = "--q-bits" if args.q_bits else "--q-group-size"
        raise Error(f"A GGUF has one fixed recipe. Leave out {flag}, or use --mlx-path.")
    if args.mlx_path and args.q_bits is None and (args.calibrate or args.q_group_size):
        flag = "--calibrate" if args.calibrate else "--q-group-size"
        raise Error(f"{flag} does nothing in a lossless conversion. Add --q-bits 2, 3 or 4.")
    # Check the arguments first, since the download can take hours.
    path, backend = (args.mlx_path or args.gguf_path).expanduser(), open_backend(args.backend)
    if args.gguf_path:
        to_gguf.check_file(path)
    else:
        check_destination(path)
    text = read_text(args.calibrate) if args.calibrate else None
    location = locate(args.model, args.revision)
    check_source(location.gguf)
    if args.gguf_path:
        to_gguf.check_config(open_checkpoint(location.folder).config)
    checkpoint = open_checkpoint(*fetch(location))
    windows = []
    if text is not None:
        tokenizer = tokenizer_of(checkpoint)
        windows = windows_for(checkpoint, tokenizer, text, _CALIBRATION_WINDOW, args.max_tokens)
    if args.gguf_path:
        print(f"Wrote {amount(to_gguf.convert(checkpoint, path, windows, backend))} to {path}")
        return
    recipe = Recipe(args.q_bits, args.q_group_size or Recipe.group, windows)
    summary = convert(checkpoint, path, recipe, backend)
    if args.q_bits and not summary.requantized:
        print(
            f"The routed experts already have at most {args.q_bits} bits, so no value changed.",
            file=sys.stderr,
        )
    print(f"Wrote {amount(summary.nbytes)} to {path}")
