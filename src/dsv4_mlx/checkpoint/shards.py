"""Lists the tensors of a folder of safetensors files, from their headers alone."""

from __future__ import annotations

import math
import struct
from pathlib import PureWindowsPath
from typing import Any

from ..errors import Error
from ..formats.matrix import DTYPES
from .folder import Folder, cut_short, damaged, parse_json, parts_of
from .names import is_extra
from .tensors import Tensor

INDEX = "model.safetensors.index.json"

_MAX_HEADER = 100_000_000
"""The limit that safetensors itself sets."""
_WIDTHS = {name: dtype.size for name, dtype in DTYPES.items()} | {"F8_E4M3": 1, "F8_E8M0": 1}


def shard_names(folder: Folder) -> list[str]:
    if folder.size(INDEX) is None:
        found = [n for n in folder.names() if n.startswith("model") and n.endswith(".safetensors")]
        if not found:
            raise Error(f"{folder} holds no model*.safetensors files. Download the weights too.")
        return sorted({part for name in found for part in parts_of(name)})
    files = folder.json(INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or {type(n) for n in files.values()} != {str}:
        raise damaged(folder.label(INDEX), "its weight_map does not map tensors to files")
    names = sorted(set(files.values()))
    for name in names:
        require_inside(folder.label(INDEX), name)
    return names


def require_inside(label: str, name: str) -> None:
    """`label` is the file that gave this name."""
    # Windows rules are the stricter: both kinds of slash separate, and drives count.
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not name.isprintable():
        raise Error(
            f"{label} names {name!r}, which is outside its folder. "
            "Get the checkpoint from a source that you trust."
        )


def list_tensors(folder: Folder) -> list[Tensor]:
    return [tensor for name in shard_names(folder) for tensor in read_header(folder, name)]


def read_header(folder: Folder, name: str) -> list[Tensor]:
    label = folder.label(name)
    with folder.open(name) as (file, size):
        if size < 8:
            raise cut_short(label, size, 8)
        (length,) = struct.unpack("<Q", file.read(8))
        if length > _MAX_HEADER:
            raise damaged(label, "it does not start as a safetensors file does")
        if 8 + length > size:
            raise cut_short(label, size, 8 + length)
        header = parse_json(file.read(length), label)
    header.pop("__metadata__", None)
    tensors = [_tensor(label, name, 8 + length, *item) for item in header.items()]
    end = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if end > size:
        raise cut_short(label, size, end)
    return tensors


def _tensor(label: str, file: str, base: int, name: str, entry: Any) -> Tensor:
    try:
        kind, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        width = _WIDTHS.get(kind)
        sound = all(type(n) is int and n >= 0 for n in (*shape, start, stop))
    except (KeyError, TypeError, ValueError):
        raise damaged(label, f"its entry for {name} is malformed") from None
    if width is None and sound and is_extra(name):
        # Listed all the same, so that it costs only the drafter or tower that it belongs to.
        return Tensor(name, kind, shape, stop - start, file, base + start)
    if width is None:
        raise Error(
            f"{name} in {label} has type {kind}, which is not supported. "
            f"Use a checkpoint made of {', '.join(_WIDTHS)}."
        )
    if not sound or stop - start != math.prod(shape) * width:
        raise damaged(label, f"the shape and offsets of {name} disagree")
    return Tensor(name, kind, shape, stop - start, file, base + start)
