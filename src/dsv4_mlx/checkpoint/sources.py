"""Resolves a path or a hub id to a checkpoint's files, and downloads them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..errors import Error
from ..progress import amount
from . import catalogue, shards
from .checkpoint import config_from, read_config
from .folder import Folder, parts_of
from .hub import Repository, Unreachable, downloaded

Source = str | os.PathLike[str] | None

DEMO = Path(__file__).parents[1] / "demo"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)


class Location(NamedTuple):
    folder: Folder
    gguf: str | None = None
    """The GGUF file in it, or its first part; None for safetensors."""


def locate(source: Source, revision: str | None = None) -> Location:
    """Find a checkpoint without downloading it."""
    if source is None:
        source = DEMO
    if listed := catalogue.named(source):
        location = locate(listed.source, revision)
        location.folder.drafter = listed.drafter
        return location
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Error(f"{source!r} names no model. Give a folder, a .gguf file or a hub id.")
    text = os.fspath(source)
    path = Path(os.path.expanduser(text)).absolute()
    if os.path.isdir(path):
        return _choose(Folder(path), None)
    if os.path.isfile(path):
        if path.suffix in (".json", ".safetensors"):
            return Location(Folder(path.parent))
        return Location(Folder(path.parent), parts_of(path.name)[0])
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if hub_id is not None and not hub_id[1].lower().endswith(".gguf"):
        return _on_hub(hub_id[1], hub_id[2], revision)
    if os.path.isdir(path.parent) and set(path.name) & set("*?"):
        return _choose(Folder(path.parent), path.name)
    raise Error(
        f"{text} does not exist. Give a folder, a .gguf file, or a hub id such as "
        "deepseek-ai/DeepSeek-V4-Flash or OWNER/REPOSITORY:FILE.gguf."
    )


def needs_our_loader(source: str | os.PathLike[str]) -> bool:
    """Whether it is a short name or names a GGUF, which mlx-lm's loader cannot read."""
    text = os.fspath(source)
    if os.path.isdir(path := os.path.expanduser(text)):
        return _choose(Folder(Path(path)), None).gguf is not None
    hub_id = _HUB_ID.fullmatch(text)
    return bool(
        catalogue.named(text)
        or (hub_id and hub_id[2])
        or text.lower().endswith((".gguf", "-gguf"))
        or set(text) & set("*?")
    )


def fetch(location: Location, approve: Callable[[int], None] | None = None) -> Location:
    """Download the checkpoint unless it is local. `approve` gets the size first, and may raise."""
    folder, gguf = location
    if not isinstance(folder, Repository):
        return location
    if gguf is None:
        config_from(read_config(folder), folder.label("config.json"))
    weights = parts_of(gguf) if gguf else shards.shard_names(folder)
    if absent := [name for name in weights if folder.size(name) is None]:
        raise Error(f"{folder.label(absent[0])} is missing. Choose another file or revision.")
    if approve is not None:
        approve(sum(folder.size(name) or 0 for name in weights))
    extras = () if gguf else ("config.json", shards.INDEX, *TOKENIZER_FILES)
    names = [name for name in extras if folder.size(name) is not None] + weights
    local = Folder(folder.download(names))
    local.drafter = folder.drafter
    return Location(local, gguf)


def _on_hub(repo: str, pattern: str | None, revision: str | None) -> Location:
    folder: Folder | None
    try:
        folder = Repository(repo, revision)
    except Unreachable:
        if (folder := downloaded(repo, revision)) is None:
            raise
    return _choose(folder, pattern)


def _choose(folder: Folder, pattern: str | None) -> Location:
    names = folder.names()
    files = [name for name in names if name.lower().endswith(".gguf")]
    safetensors = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    if pattern is None and (safetensors or not files):
        return Location(folder)
    wanted = files if pattern is None else _matching(files, pattern)
    choices = sorted({parts_of(name)[0] for name in wanted})
    if len(choices) == 1:
        return Location(folder, choices[0])
    if not files:
        raise Error(f"{folder} holds no .gguf files. Leave out {pattern!r}.")
    listing = "".join(
        f"\n  {folder.label(first)}  ({amount(sum(folder.size(n) or 0 for n in parts_of(first)))})"
        for first in choices or sorted({parts_of(name)[0] for name in files})
    )
    matching = "" if pattern is None else f" matching {pattern!r}"
    raise Error(
        f"{folder} holds {len(choices) or 'no'} GGUF models{matching}. Choose one:{listing}"
    )


def _matching(names: list[str], pattern: str) -> list[str]:
    """By the first rule that finds any: the exact name, a glob, or a part of the name."""
    lower = pattern.lower()
    return (
        [name for name in names if pattern in (name, name.rpartition("/")[2])]
        or [name for name in names if fnmatchcase(name.lower(), lower)]
        or [name for name in names if fnmatchcase(name.lower().rpartition("/")[2], lower)]
        or [name for name in names if lower in name.lower()]
    )
