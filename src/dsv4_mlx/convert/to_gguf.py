"""Rewrites a V4 checkpoint as one GGUF in ds4's recipe, holding one tensor in memory at a time.

The file grows inside a folder beside its destination, and is moved out when it is whole.
"""

from __future__ import annotations

import os
from itertools import accumulate
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..backend import Backend
from ..checkpoint.build import activation_dtype, require_now, skeleton
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.matching import Entry
from ..checkpoint.tensors import Reader, Tensor, from_disk
from ..config import Config
from ..errors import Error
from ..progress import byte_bar
from . import importance, job
from .convert import check_source
from .gguf_header import ALIGNMENT, metadata_of, write_header
from .gguf_recipe import encode, tensor_of
from .output import Output, check_destination, claim

_GROWING = "model.gguf.growing"


def check_file(path: Path, source: Path | None = None) -> Path:
    """Accept only a new .gguf file outside the source. Gives the folder that it grows in."""
    if path.suffix != ".gguf":
        raise Error(f"{path} does not end in .gguf, which loading goes by. Add that to its name.")
    if os.path.lexists(path):
        raise Error(f"{path} already exists. Choose a new name.")
    folder = path.with_suffix(".unfinished")
    check_destination(folder, source)
    return folder


def check_config(config: Config) -> None:
    if config.model_type != Config.model_type:
        raise Error(
            "Only V4 Flash and V4 Pro can be written as a GGUF, not V4.1. "
            "Convert it with --mlx-path and --q-bits."
        )


def convert(checkpoint: Checkpoint, path: Path, calibration: job.Windows, backend: Backend) -> int:
    """Write to `path`, or resume the same conversion. Gives the size of the file."""
    check_source(checkpoint.gguf)
    check_config(checkpoint.config)
    folder = check_file(path, checkpoint.folder.path)
    model, entries = skeleton(checkpoint, dtype=activation_dtype(None), backend=backend)
    trunk = [entry for entry in entries if not entry.slot.path.startswith("mtp.")]
    tensors, metadata = [tensor_of(entry.slot) for entry in trunk], metadata_of(checkpoint)
    with claim(folder, {"recipe": "ds4-q2"} | job.identity(checkpoint, calibration)) as output:
        done = _resume(output, metadata, tensors)
        todo = list(zip(trunk, tensors, strict=True))[done:]
        needed = sum(_padded(tensor.nbytes) for _, tensor in todo)
        with job.calibrated(
            output, checkpoint, model, entries, calibration, needed, diagonal=True
        ) as squares:
            _append(folder / _GROWING, todo, from_disk(checkpoint.folder.path), squares)
        check_file(path)  # Hours have passed.
        (folder / _GROWING).rename(path)
        (folder / job.IMPORTANCE).unlink(missing_ok=True)
    # The Finder may have left a file of its own there.
    if not any(folder.iterdir()):
        folder.rmdir()
    return path.stat().st_size


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _resume(output: Output, metadata: dict[str, Any], tensors: list[Tensor]) -> int:
    """Cut the file back to its header and its finished tensors, and say how many those are."""
    scratch = output.path / "header.partial"
    write_header(scratch, metadata, tensors)
    header = scratch.read_bytes()
    scratch.unlink()
    header = header.ljust(_padded(len(header)), b"\0")
    with (output.path / _GROWING).open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if file.read(len(header)) != header:
            file.truncate(0)
            file.write(header)
            return 0
        # A tensor is synced before the next begins, so only a byte after it proves it is on disk.
        ends = list(accumulate((_padded(t.nbytes) for t in tensors), initial=len(header)))
        done = sum(end < size for end in ends[1:])
        file.truncate(ends[done])
        return done


def _append(
    path: Path, todo: list[tuple[Entry, Tensor]], read: Reader, squares: job.Moments | None
) -> None:
    with path.open("ab") as file, byte_bar("Converting", sum(t.nbytes for _, t in todo)) as bar:
        for entry, tensor in todo:
            own = (
                squares[importance.key_of(entry.slot.path)]
                if squares and entry.slot.routed
                else None
            )
            for data in encode(entry.read(read, require_now), tensor, own):
                bar.update(file.write(np.array(mx.contiguous(data), copy=False).data))
            file.write(bytes(-tensor.nbytes % ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())
            mx.clear_cache()
