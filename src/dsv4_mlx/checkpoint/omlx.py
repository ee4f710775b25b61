"""What oMLX's V4.1 packs record in their config. mlx-serve's packs follow the same layout.

Their matrices are ordinary MLX ones, whose formats show in their shapes. Their Engram tables may
lie in files that the index does not name: the release's own shards, which hold other tensors too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import Error
from . import shards
from .folder import Folder, damaged
from .tensors import Tensor

KEY = "omlx_deepseek_v41"
UNFINISHED = "conversion.inprogress.json"
"""Lies in a pack until oMLX has written all of it."""

_VERSION = 1
_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")


def check(values: Mapping[str, Any], label: str) -> None:
    """Refuse a pack whose version or formats we do not know, before anything is downloaded."""
    if (pack := values.get(KEY)) is None:
        return
    advice = "Use one of oMLX's oQ packs, or a model from `dsv4 models`."
    if (version := pack.get("version") if isinstance(pack, dict) else pack) != _VERSION:
        raise Error(
            f"{label} describes version {version!r:.40} of oMLX's layout, and only version "
            f"{_VERSION} is supported. {advice}"
        )
    for module, spec in _records(values, "quantized_modules", label):
        if (mode := spec.get("mode", "affine")) not in _MODES:
            raise Error(
                f"{label} has {module} in oMLX's format {mode!r:.40}, which is not supported. "
                + advice
            )


def table_files(folder: Folder, values: Mapping[str, Any]) -> list[str]:
    return sorted({file for _, file, _ in _table_planes(folder, values)})


def with_tables(folder: Folder, values: Mapping[str, Any], listed: list[Tensor]) -> list[Tensor]:
    """`listed`, and those planes of the Engram tables that it lacks, under their modules' names."""
    planes = list(_table_planes(folder, values))
    present = {(tensor.file, tensor.name) for tensor in listed} if planes else set()
    headers: dict[str, dict[str, Tensor]] = {}
    tables = []
    for name, file, key in planes:
        if (file, key) in present:
            continue
        if file not in headers:
            headers[file] = {tensor.name: tensor for tensor in shards.read_header(folder, file)}
        if key not in headers[file]:
            raise damaged(folder.label(file), f"it lacks {key}, which config.json says it holds")
        tables.append(headers[file][key]._replace(name=name))
    return listed + tables


def _table_planes(folder: Folder, values: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """For each plane: our name for it, its file, and its name in that file."""
    label = folder.label("config.json")
    for module, spec in _records(values, "engram_tables", label):
        suffixes = {"weight": "weight", "scale": "scale"}
        if spec.get("bias_key"):
            suffixes |= {"scale": "scales", "bias": "biases"}
        for role, suffix in suffixes.items():
            file = (role != "weight" and spec.get("scale_file")) or spec.get("weight_file")
            if (key := spec.get(f"{role}_key")) is None and role != "weight":
                continue
            if not (isinstance(file, str) and isinstance(key, str)):
                raise damaged(label, f"{KEY} does not say where the {role} of {module} is")
            shards.require_inside(label, file)
            yield f"{module}.{suffix}", file, key


def _records(values: Mapping[str, Any], key: str, label: str) -> list[tuple[str, dict[str, Any]]]:
    records = (values.get(KEY) or {}).get(key) or {}
    if not isinstance(records, dict) or not all(isinstance(v, dict) for v in records.values()):
        raise damaged(label, f"{KEY}.{key} does not describe each module in a JSON object")
    return list(records.items())
