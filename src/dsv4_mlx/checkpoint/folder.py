"""Opens a checkpoint's files, with errors for missing, truncated and Git LFS pointer files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import Error

_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON = 1 << 28
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)", re.DOTALL)
_HALF = re.compile(r"(.*-Layers)(?:00-([0-9]{2})|-([0-9]{2})-output)\.gguf", re.DOTALL)


class Folder:
    """A folder on this machine. `hub.Repository` is one that has not been downloaded."""

    drafter: str | None = None
    """For a model from the catalogue, the source of a drafter that is published apart."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def label(self, name: str) -> str:
        """How messages refer to a file."""
        return str(self.path / name)

    def names(self) -> list[str]:
        try:
            # macOS leaves a hidden `._` twin of every file on some external disks.
            return sorted(name for name in os.listdir(self.path) if not name.startswith("."))
        except OSError as error:
            raise Error(f"Cannot list {self}: {error.strerror}. Check its permissions.") from None

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        return (self.path / name).stat().st_size if os.path.isfile(self.path / name) else None

    def _open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """A file that the checkpoint needs, and its size."""
        size = self.size(name)
        if size is None:
            raise Error(f"{self.label(name)} is missing. Download it into the same folder.")
        try:
            with self._open(name) as file:
                if size < 1024 and file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise Error(
                        f"{self.label(name)} is a Git LFS pointer, not the file itself. "
                        "Run `git lfs pull` in its folder, or load the model by its hub id."
                    )
                file.seek(0)
                yield file, size
        except OSError as error:
            reason = error.strerror or error
            raise Error(f"Cannot read {self.label(name)}: {reason}. Check that file.") from None

    def json(self, name: str) -> dict[str, Any]:
        with self.open(name) as (file, size):
            if size > _MAX_JSON:
                raise damaged(self.label(name), f"{size:,} bytes is too much for JSON")
            return parse_json(file.read(), self.label(name))

    def optional_json(self, name: str) -> dict[str, Any]:
        return {} if self.size(name) is None else self.json(name)


def parse_json(data: bytes, label: str) -> dict[str, Any]:
    try:
        # Given bytes, the parser finds the encoding itself and skips a byte order mark.
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(label, f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(label, "it does not hold a JSON object")
    return value


def parts_of(name: str) -> list[str]:
    """The files of the set that `name` is one of, as `x-00002-of-00003.y` is. Else only itself."""
    if halves := halves_of(name):
        return halves
    match = _NUMBERED.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{n:05d}-of-{count}{suffix}" for n in range(1, int(count) + 1)]


def halves_of(name: str) -> list[str] | None:
    """ds4 cuts a model in two by layer: `x-Layers00-30.gguf` and `x-Layers-31-output.gguf`."""
    if (match := _HALF.fullmatch(name)) is None:
        return None
    stem, second = match[1], int(match[2]) + 1 if match[2] else int(match[3])
    return [f"{stem}00-{second - 1:02d}.gguf", f"{stem}-{second:02d}-output.gguf"]


def damaged(label: str, reason: str) -> Error:
    return Error(f"{label} is damaged: {reason}. Download it again.")


def cut_short(label: str, size: int, needed: int) -> Error:
    return Error(
        f"{label} is cut short: it has {size:,} bytes and needs at least {needed:,}. "
        "Finish or repeat its download."
    )
