"""Rewrites a checkpoint as an MLX folder, holding one tensor in memory at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..backend import Backend
from ..checkpoint import omlx
from ..checkpoint.build import activation_dtype, require_now, skeleton
from ..checkpoint.checkpoint import FORMAT_KEY, FORMAT_VERSION, Checkpoint
from ..checkpoint.matching import Entry
from ..checkpoint.shards import INDEX
from ..checkpoint.sources import TOKENIZER_FILES
from ..checkpoint.tensors import Reader, Tensor, from_disk
from ..errors import Error
from ..formats.matrix import TYPE_NAMES, Affine, Matrix, Microscaled
from ..progress import byte_bar
from . import importance, job
from .job import Moments, Windows
from .output import Output, check_destination, claim, shard_header
from .quantize import requantize

SHARD_BYTES = 4 << 30

_CHUNK_BYTES = 256 << 20
"""A tensor that is only copied is read in chunks, since one Engram table takes 98 GB."""
_COPIED = (*TOKENIZER_FILES, "LICENSE")
# These config keys describe the source's quantisation, or name code that is not copied.
_DROPPED_KEYS = (
    "quantization",
    "quantization_config",
    "expert_dtype",
    "auto_map",
    "model_file",
    omlx.KEY,
)


@dataclass(frozen=True)
class Recipe:
    bits: int | None = None
    """For the routed experts, except a drafter's. None makes the conversion lossless."""
    group: int = 64
    calibration: Windows = ()
    """Sequences of token ids, on which the experts' inputs are measured."""

    def target(self, entry: Entry) -> Affine | None:
        """The format to requantise `entry` to, or None to keep what is stored."""
        if self.bits is None or not entry.slot.routed or entry.slot.path.startswith("mtp."):
            return None
        # Requantising FP4 to 4-bit integers would lose precision and take more room.
        stored = entry.stored.format.quantization
        if stored and stored["bits"] <= self.bits:
            return None
        if (columns := entry.slot.shape[-1]) % self.group:
            raise Error(
                f"{entry.slot.path} has {columns} columns, which groups of {self.group} do not "
                "divide. Choose a smaller group size."
            )
        return Affine(self.bits, self.group, mx.bfloat16)


class Summary(NamedTuple):
    nbytes: int
    requantized: int
    """How many stacks of experts changed format."""


class _Item(NamedTuple):
    """One parameter of the output."""

    tensors: list[Tensor]
    source: Entry | Tensor
    """A bare tensor is copied as it is."""
    target: Affine | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def convert(checkpoint: Checkpoint, path: Path, recipe: Recipe, backend: Backend) -> Summary:
    """Write to `path`, or resume the same conversion there. `backend` runs the calibration."""
    check_source(checkpoint.gguf)
    check_destination(path, checkpoint.folder.path)
    model, entries = skeleton(checkpoint, dtype=activation_dtype(None), backend=backend)
    items = [_item(entry, recipe) for entry in entries]
    used = {tensor.name for entry in entries for tensor in entry.stored.tensors}
    items += [_Item([t], t) for t in checkpoint.tensors if t.name not in used]
    requantized = [entry for entry in entries if recipe.target(entry)]
    calibration = recipe.calibration if requantized else ()
    shards, read = _shards(items), from_disk(checkpoint.folder.path)
    provenance = {
        "format_version": FORMAT_VERSION,
        "expert_bits": recipe.bits if requantized else None,
        "group_size": recipe.group if requantized else None,
        "calibration_tokens": sum(map(len, calibration)),
    }
    with claim(path, provenance | job.identity(checkpoint, calibration)) as output:
        todo = {name: shard for name, shard in shards.items() if not output.has(name, _size(shard))}
        needed, windows = sum(map(_size, todo.values())), calibration if todo else ()
        with job.calibrated(output, checkpoint, model, entries, windows, needed) as moments:
            _write_shards(output, todo, read, moments)
        _write_metadata(output, checkpoint, shards, provenance)
        (path / job.IMPORTANCE).unlink(missing_ok=True)
    return Summary(sum(item.nbytes for item in items), len(requantized))


def check_source(gguf: str | None) -> None:
    if gguf is not None:
        raise Error(
            f"{gguf} is a GGUF file, and those are not converted. "
            "Load it as it is, or convert DeepSeek's release."
        )


def _item(entry: Entry, recipe: Recipe) -> _Item:
    slot, target = entry.slot, recipe.target(entry)
    planes = entry.outline().planes
    if target is not None:
        planes = tuple(mx.quantize(mx.zeros(slot.shape, target.dtype), **target.quantization))
    named = slot.kind is not None or slot.key == "weight"
    suffixes = (".weight", ".scales", ".biases") if named else ("",)
    tensors = [
        Tensor(slot.path + suffix, TYPE_NAMES[plane.dtype], plane.shape, plane.nbytes)
        for suffix, plane in zip(suffixes, planes, strict=False)
    ]
    return _Item(tensors, entry, target)


def _shards(items: list[_Item]) -> dict[str, list[_Item]]:
    shards: list[list[_Item]] = []
    room = 0
    for item in items:
        if item.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(item)
        room -= item.nbytes
    name = "model-{:05d}-of-{:05d}.safetensors".format
    return {name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}


def _header(shard: list[_Item]) -> bytes:
    return shard_header([tensor for item in shard for tensor in item.tensors])


def _size(shard: list[_Item]) -> int:
    return len(_header(shard)) + sum(item.nbytes for item in shard)


def _write_shards(
    output: Output, shards: dict[str, list[_Item]], read: Reader, moments: Moments | None
) -> None:
    total = sum(item.nbytes for shard in shards.values() for item in shard)
    with byte_bar("Converting", total) as bar:
        for name, shard in shards.items():
            with output.create(name) as file:
                file.write(_header(shard))
                for item in shard:
                    for plane in _planes(item, read, moments):
                        file.write(np.array(mx.contiguous(plane).view(mx.uint8), copy=False).data)
                        bar.update(plane.nbytes)
            mx.clear_cache()


def _planes(item: _Item, read: Reader, moments: Moments | None) -> Iterator[mx.array]:
    if isinstance(item.source, Tensor):
        for start in range(0, item.nbytes, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, item.nbytes - start)
            chunk = item.source._replace(offset=item.source.offset + start, nbytes=size)
            yield read([chunk], mx.uint8, (size,))
        return
    matrix: Matrix = item.source.read(read, require_now)
    if item.target is not None:
        inputs = None if moments is None else moments[importance.key_of(item.source.slot.path)]
        matrix = requantize(matrix, item.target, inputs)
    yield from matrix.planes


def _write_metadata(
    output: Output,
    checkpoint: Checkpoint,
    shards: dict[str, list[_Item]],
    provenance: dict[str, Any],
) -> None:
    items = [item for shard in shards.values() for item in shard]
    files = {t.name: name for name, shard in shards.items() for item in shard for t in item.tensors}
    total = sum(item.nbytes for item in items)
    output.write_json(INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    for name in _COPIED:
        if checkpoint.folder.size(name) is None:
            continue
        if name.endswith(".json"):
            # Parsed and written again, since mlx-lm stumbles over a byte order mark.
            output.write_json(name, checkpoint.folder.json(name))
        else:
            with checkpoint.folder.open(name) as (source, _), output.create(name) as file:
                file.write(source.read())
    quantization = Microscaled(8).quantization
    for item in items:
        if isinstance(item.source, Entry) and item.source.slot.kind is not None:
            format = item.target or item.source.stored.format
            if format.quantization:
                quantization[item.source.slot.path] = format.quantization
    config = {key: value for key, value in checkpoint.metadata.items() if key not in _DROPPED_KEYS}
    output.write_json(
        "config.json", config | {"quantization": quantization, FORMAT_KEY: provenance}
    )
