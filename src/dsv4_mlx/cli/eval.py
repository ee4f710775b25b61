"""Measure perplexity on a text file and, against a second checkpoint, KL and top-1 agreement."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from ..backend import open_backend
from ..bench.scoring import score, windows_for
from ..checkpoint.build import activation_dtype, skeleton
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.sources import fetch, locate
from ..errors import Error
from ..loading import tokenizer_of
from ..text.corpus import read_text
from .options import DEMO_NOTICE, add_model_options, number

_LINES = {
    "tokens": "Tokens                {:,}",
    "perplexity": "Perplexity            {:.4f}",
    "reference_perplexity": "Reference perplexity  {:.4f}",
    "kl_divergence": "KL divergence         {:.5f} nats a token",
    "top1_agreement": "Top-1 agreement       {:.2%}",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, adapter=False)
    add = parser.add_argument
    add("--text", type=Path, required=True, metavar="FILE", help="plain text to score")
    add("--reference", metavar="MODEL", help="a second checkpoint, usually the one converted from")
    add(
        "--context",
        type=number(int, 2, 16384),
        default=2048,
        help="tokens in each window of the text (default: %(default)s)",
    )
    add("--max-tokens", type=number(int, 1), help="of the text to score (default: all)")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    text, backend = read_text(args.text), open_backend(args.backend)
    if args.model is None:
        print(DEMO_NOTICE, file=sys.stderr)
    location = locate(args.model, args.revision)
    other = None if args.reference is None else locate(args.reference)
    checkpoint = open_checkpoint(*fetch(location))
    # Check this checkpoint's tensors now, not after the reference model's long run.
    skeleton(checkpoint)
    sizes = (text, args.context, args.max_tokens)
    windows = windows_for(checkpoint, tokenizer_of(checkpoint), *sizes)
    reference = None if other is None else open_checkpoint(*fetch(other))
    if reference is not None:
        has_tokenizer = reference.gguf or reference.folder.size("tokenizer.json")
        if reference.config.vocab_size != checkpoint.config.vocab_size or (
            has_tokenizer and windows_for(reference, tokenizer_of(reference), *sizes) != windows
        ):
            raise Error(
                f"{checkpoint} and {reference} have different vocabularies, so their predictions "
                "cannot be compared. Give two conversions of one model."
            )
    options = activation_dtype(args.dtype), backend, args.dense_bits
    results = score(checkpoint, reference, windows, *options, args.expert_cache_gb is not None)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print("\n".join(line.format(results[k]) for k, line in _LINES.items() if k in results))
