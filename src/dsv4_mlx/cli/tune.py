"""Time each kernel choice on this GPU, and save the fastest for later runs to use.

It runs a few layers of the model's shapes with random weights, so it downloads and loads none. The
report holds no path or user name, so it can be pasted into an issue as it is.
"""

from __future__ import annotations

import argparse
import math
from time import perf_counter

from ..backend import BACKENDS, Backend, open_backend, saved_tuning
from ..backend.tuning import CANDIDATES, COMBINATIONS
from ..bench.random import LAYOUTS
from ..bench.timing import ceilings
from ..checkpoint.build import activation_dtype, skeleton
from ..checkpoint.checkpoint import open_checkpoint
from ..checkpoint.sources import locate
from ..config.presets import PRESETS, variant_of
from ..errors import Error
from ..progress import say
from ..tune import report
from ..tune.rig import WORKLOADS, Rig
from ..tune.sample import Sample, formats_of, sample_of
from ..tune.search import OutOfTime, Search
from .doctor import describe_machine
from .options import add_dense_bits_option, number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="the checkpoint that you will run; only its headers are read")
    add("--revision", help="a branch, tag or commit of a hub model")
    add("--shapes", choices=list(PRESETS), help="in place of --model (default: flash)")
    add("--layout", choices=list(LAYOUTS), help="the formats for --shapes (default: q2)")
    add("--dtype", choices=["bfloat16", "float32"], help="of activations (default: bfloat16)")
    add("--backend", choices=BACKENDS[:3], default="auto")
    add_dense_bits_option(parser)
    add(
        "--minutes",
        type=number(float, 0, 24 * 60),
        default=5,
        help="stop after about this long, keeping what has won (default: %(default)s)",
    )
    add("--reset", action="store_true", help="remove this chip's saved table, and time nothing")


def run(args: argparse.Namespace) -> None:
    if args.model is not None and (args.shapes or args.layout):
        raise Error("--model gives the shapes and formats. Leave out --shapes and --layout.")
    if args.reset:
        saved_tuning.remove()
        print("The built-in table will be used.")
        return
    began, backend = perf_counter(), open_backend(args.backend)
    if backend.target is None:
        print("MLX sees no GPU, so there is no kernel to tune. Models run on the reference ops.")
        return
    # Now, so that a folder that cannot be written to does not cost minutes.
    saved_tuning.require_writable()
    sample, subject = _sample(args, Backend(backend.target))
    limits, rig = ceilings(), Rig(sample, WORKLOADS, perf_counter)
    search, trials = Search(rig, backend.tuning, began + 60 * args.minutes), []
    try:
        search.prepare()
    except OutOfTime:
        raise Error(
            f"The time ran out before any choice was tried, so nothing was saved. Run it again "
            f"with --minutes {max(math.ceil(2 * args.minutes), 5)}."
        ) from None
    for trial in search.trials(CANDIDATES, COMBINATIONS):
        trials.append(trial)
        say(report.line_of(trial))
        if trial.outcome == "kept":
            # At once, so that Ctrl-C loses nothing that has won.
            saved_tuning.save(search.best)
    saved_tuning.save(search.best)
    times = search.compare()
    print("```")
    describe_machine()
    print(f"model     {subject}")
    print(f"timed     layers of each kind, at a context of {rig.context:,} tokens")
    print("\n".join(report.lines(sample, limits, times, trials)))
    ending = "Tried every choice" if search.finished else "Ran out of --minutes with choices left"
    print(f"\n{ending}, in {perf_counter() - began:.0f} s.\n```")
    say(f"Saved in {saved_tuning.path()}")


def _sample(args: argparse.Namespace, backend: Backend) -> tuple[Sample, str]:
    """The model to time, and a description of it that holds no path."""
    dtype = activation_dtype(args.dtype)
    if args.model is None:
        config, formats = PRESETS[args.shapes or "flash"], LAYOUTS[args.layout or "q2"]
    else:
        checkpoint = open_checkpoint(*locate(args.model, args.revision))
        config, formats = checkpoint.config, formats_of(skeleton(checkpoint)[1])
    sample = sample_of(config, formats, dtype, backend, args.dense_bits)
    return sample, f"{variant_of(config)} in {', '.join(sample.labels)}"
