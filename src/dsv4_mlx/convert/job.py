"""What a conversion needs to resume: the identity of its inputs, and its calibration on disk."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from zipfile import ZipFile

import numpy as np

from ..checkpoint.build import attach_tables
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.matching import Entry
from ..checkpoint.tensors import Tensor, from_disk
from ..models import Model
from . import importance
from .output import Output
from .quantize import RUN

Moments = Mapping[str, np.ndarray]
"""By `importance.key_of` a stack."""
Windows = Sequence[Sequence[int]]

IMPORTANCE = "importance.npz"


def identity(checkpoint: Checkpoint, calibration: Windows) -> dict[str, str]:
    return {"source": _fingerprint(checkpoint), "text": _digest(calibration)}


@contextmanager
def calibrated(
    output: Output,
    checkpoint: Checkpoint,
    model: Model,
    entries: list[Entry],
    windows: Windows,
    needed: int,
    *,
    diagonal: bool = False,
) -> Iterator[Moments | None]:
    """The experts' moments on `windows`, if there are any, with room for `needed` bytes more.

    With `diagonal`, only each column's mean square is kept, as `[experts, columns]`.
    """
    if windows and not output.has(IMPORTANCE):
        attach_tables(model, checkpoint)
        stacks = [e for e in entries if e.slot.routed and e.slot.path.startswith("layers.")]
        output.require_space(needed + importance.nbytes_of(stacks) // (RUN if diagonal else 1))
        # On disk, since it runs to gigabytes and a resumed conversion needs it again.
        with output.create(IMPORTANCE) as file, ZipFile(file, "w") as archive:

            def store(name: str, moments: np.ndarray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, importance.diagonal(moments) if diagonal else moments)

            importance.measure(model, entries, from_disk(checkpoint.folder.path), windows, store)
    output.require_space(needed)
    if not windows:
        yield None
        return
    with np.load(output.path / IMPORTANCE) as moments:
        yield moments


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Identifies the source. Data is sampled too, since revisions share a config and shapes."""
    by_file: dict[str, list[Tensor]] = {}
    for tensor in checkpoint.tensors:
        by_file.setdefault(tensor.file, []).append(tensor)
    samples = []
    for name, tensors in by_file.items():
        with checkpoint.folder.open(name) as (file, _):
            for tensor in tensors[:: len(tensors) // 32 + 1]:
                file.seek(tensor.offset)
                samples.append(file.read(min(tensor.nbytes, 256)).hex())
    return _digest([checkpoint.metadata, checkpoint.tensors, samples])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
