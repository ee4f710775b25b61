"""Resolves a path or a hub id to a checkpoint's files, and downloads them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..errors import Error
from ..progress import amount, say
from . import catalogue, omlx, shards
from .checkpoint import config_from, read_config
from .folder import Folder, parts_of
from .hub import Repository, Unavailable, snapshots

Source = str | os.PathLike[str] | None

DEMO = Path(__file__).parents[1] / "demo"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
_CUT = re.compile(r"(?<=\.gguf)\.part\d+$")


class _NoMatch(Error):
    """No GGUF model matches the pattern."""


class _Ambiguous(Error):
    """Several GGUF models match the pattern."""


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
        if _CUT.search(path.name):
            raise _cut_refusal(str(path))
        if path.suffix in (".json", ".safetensors"):
            return Location(Folder(path.parent))
        return Location(Folder(path.parent), parts_of(path.name)[0])
    hub_id = _HUB_ID.fullmatch(text) if isinstance(source, str) else None
    if hub_id is not None and not hub_id[1].lower().endswith(".gguf"):
        return _on_hub(hub_id[1], hub_id[2], revision)
    if os.path.isdir(path.parent) and set(path.name) & set("*?"):
        return _choose(Folder(path.parent), path.name)
    raise Error(
        f"{text} does not exist. Give a folder, a .gguf file, a hub id such as "
        "deepseek-ai/DeepSeek-V4-Flash or OWNER/REPOSITORY:FILE.gguf, or a name from "
        f"`dsv4 models`: {', '.join(catalogue.CATALOGUE)}."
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
    """Download a model unless it is local. `approve` gets the size first, and may raise."""
    folder, gguf = location
    if isinstance(folder, Repository):
        if gguf is None:
            config_from(read_config(folder), folder.label("config.json"))
        size = sum(folder.size(name) or 0 for name in _weight_files(location))
        if approve is not None:
            approve(size)
    return download(location)


def download(location: Location) -> Location:
    """The files of a model or of a drafter, on this machine."""
    folder, gguf = location
    if not isinstance(folder, Repository):
        return location
    extras = () if gguf else ("config.json", shards.INDEX, *TOKENIZER_FILES)
    names = [name for name in extras if folder.size(name) is not None] + _weight_files(location)
    local = Folder(folder.download(names))
    local.drafter = folder.drafter
    return Location(local, gguf)


def _weight_files(location: Location) -> list[str]:
    """Raises unless all of them are there."""
    folder, gguf = location
    if gguf is not None:
        names = parts_of(gguf)
    else:
        tables = omlx.table_files(folder, read_config(folder))
        names = sorted({*shards.shard_names(folder), *tables})
    if absent := [name for name in names if folder.size(name) is None]:
        raise Error(f"{folder.label(absent[0])} is missing. Choose another file or revision.")
    return names


def _on_hub(repo: str, pattern: str | None, revision: str | None) -> Location:
    """What the hub has. If it does not give that, a whole copy that was downloaded earlier."""
    try:
        folder = Repository(repo, revision)
        location = _choose(folder, pattern)
        if folder.size(first := location.gguf or "config.json") is not None:
            folder.require_access(first)
        return location
    except (Unavailable, _NoMatch) as error:
        problem: Error = error
    for snapshot in snapshots(repo, revision):
        try:
            _weight_files(location := _choose(snapshot, pattern))
        except _Ambiguous:
            raise
        except Error:
            continue  # This commit's download was of another file, or was never finished.
        cause = str(problem).partition(". ")[0]
        say(f"{cause}. Using the copy downloaded earlier, of commit {snapshot.path.name[:7]}.")
        return location
    raise problem


def _choose(folder: Folder, pattern: str | None) -> Location:
    names = folder.names()
    files = [name for name in names if name.lower().endswith(".gguf")]
    safetensors = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    cut = [name for name in names if _CUT.search(name)]
    if pattern is None and (safetensors or not (files or cut)):
        return Location(folder)
    wanted = files if pattern is None else _matching(files, pattern)
    choices = sorted({parts_of(name)[0] for name in wanted})
    if len(choices) == 1:
        return Location(folder, choices[0])
    if not choices and (pieces := _matching(cut, pattern or "")):
        raise _cut_refusal(folder.label(pieces[0]))
    if not files:
        raise _NoMatch(f"{folder} holds no .gguf files. Leave out {pattern!r}.")
    listing = "".join(
        f"\n  {folder.label(first)}  ({amount(sum(folder.size(n) or 0 for n in parts_of(first)))})"
        for first in choices or sorted({parts_of(name)[0] for name in files})
    )
    matching = "" if pattern is None else f" matching {pattern!r}"
    raise (_Ambiguous if choices else _NoMatch)(
        f"{folder} holds {len(choices) or 'no'} GGUF models{matching}. Choose one:{listing}"
    )


def _cut_refusal(label: str) -> Error:
    name = _CUT.sub("", re.split("[/:]", label)[-1])
    return _NoMatch(
        f"{label} is one piece of a GGUF that was cut in two, and must be joined first. With both "
        "pieces in a folder of your own, run "
        f"`cat {name}.part2 >> {name}.part1 && mv {name}.part1 {name}`."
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
