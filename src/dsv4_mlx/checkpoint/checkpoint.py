"""A checkpoint of any layout, opened as far as its headers."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..errors import Error
from . import gguf_model, omlx, shards
from .engram import Tables, take_tables
from .extras import drop_unreadable, readable_config
from .folder import Folder
from .matching import Groups, group
from .tensors import Tensor

FORMAT_KEY = "dsv4_mlx"
"""Where in config.json `dsv4 convert` describes its output."""
FORMAT_VERSION = 1
UNFINISHED = "dsv4-convert.json"
"""Lies in the output folder of a conversion until that is complete."""
DRAFTER_TYPES = ("deepseek_v4_dspark", "deepseek_v4_mtp")
"""The `model_type` of a folder that holds only a drafter."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    gguf: str | None
    """The name of the GGUF file, or of its first part; None for safetensors."""
    metadata: dict[str, Any]
    """config.json, or the GGUF's keys."""
    config: Config
    tensors: list[Tensor]
    groups: Groups
    """The tensors that are parameters."""
    tables: Tables = ()
    notes: tuple[str, ...] = ()
    """Says which drafter or vision tower was left out of `groups`, and why."""

    def __str__(self) -> str:
        return self.folder.label(self.gguf) if self.gguf else str(self.folder)


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pro lists 145,000 tensors. Looking for cycles among them would take seconds."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_no_collections()
def open_checkpoint(folder: Folder, gguf: str | None = None) -> Checkpoint:
    if gguf is not None:
        metadata, config, tensors = gguf_model.read(folder, gguf)
    else:
        metadata = read_config(folder)
        config = config_from(metadata, folder.label("config.json"))
        tensors = omlx.with_tables(folder, metadata, shards.list_tensors(folder))
    groups = group(tensors)
    config, notes = drop_unreadable(config, groups)
    tables = take_tables(groups, config, folder.label(gguf) if gguf else str(folder))
    return Checkpoint(folder, gguf, metadata, config, tensors, groups, tables, notes)


def read_config(folder: Folder) -> dict[str, Any]:
    if folder.size(omlx.UNFINISHED) is not None:
        raise Error(f"{folder} holds a conversion that oMLX has not finished. Let it complete.")
    if folder.size(UNFINISHED) is not None:
        raise Error(
            f"{folder} holds an unfinished conversion. "
            "Run the same `dsv4 convert` command again to complete it."
        )
    if folder.size("config.json") is None:
        raise Error(
            f"{folder} holds neither a config.json nor a .gguf file. "
            "Give the folder that the checkpoint's own files are in."
        )
    return folder.json("config.json")


def config_from(values: dict[str, Any], label: str) -> Config:
    """The config in a config.json, if its weights are in a form that can be read."""
    made = values.get(FORMAT_KEY, {"format_version": FORMAT_VERSION})
    version = made.get("format_version") if isinstance(made, dict) else made
    if version != FORMAT_VERSION:
        raise Error(
            f"{label} has format version {version!r}, and this dsv4-mlx reads {FORMAT_VERSION}. "
            "Upgrade dsv4-mlx, or convert the model again."
        )
    if (kind := values.get("model_type")) in DRAFTER_TYPES:
        raise Error(f"{label} describes only a drafter ({kind}). Pass it as --draft-model.")
    omlx.check(values, label)
    return readable_config(values, label)
