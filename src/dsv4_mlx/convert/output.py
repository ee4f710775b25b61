"""A conversion's output folder, which is locked, written file by file and resumable."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..checkpoint.checkpoint import UNFINISHED
from ..checkpoint.folder import Folder
from ..checkpoint.tensors import Tensor
from ..errors import Error
from ..progress import amount

_PARTIAL = ".partial"


class Output:
    """Writes each file atomically, so a stopped conversion leaves it complete or absent."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def has(self, name: str, size: int | None = None) -> bool:
        found = Folder(self.path).size(name)
        return found is not None and size in (None, found)

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        partial = self.path / (name + _PARTIAL)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, name: str, value: Any) -> None:
        with self.create(name) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")

    def require_space(self, nbytes: int) -> None:
        if nbytes > (free := shutil.disk_usage(self.path).free):
            raise Error(
                f"{self.path} needs {amount(nbytes)} more, but its disk has {amount(free)} free. "
                "Make room and run the same command again, or choose another disk."
            )


def check_destination(path: Path, source: Path | None = None) -> None:
    """Accept only a new or empty folder, or an unfinished conversion, outside the source."""
    if source is not None and path.resolve().is_relative_to(source.resolve()):
        raise Error(f"{path} is inside the source, {source}. Choose a folder outside it.")
    if not os.path.lexists(path) or (path / UNFINISHED).is_file():
        return
    if not path.is_dir() or Folder(path).names():
        raise Error(f"{path} already exists and is not an empty folder. Choose a new one.")


@contextmanager
def claim(path: Path, job: dict[str, Any]) -> Iterator[Output]:
    """Lock `path` and mark it as unfinished until the block completes.

    `job` describes the conversion. Only an equal one may resume in a folder that is marked.
    """
    marker = path / UNFINISHED
    try:
        path.mkdir(parents=True, exist_ok=True)
        with marker.open("a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"Another conversion is writing {path}. Wait for it to end.") from None
            for leftover in path.glob(f"*{_PARTIAL}"):
                leftover.unlink()
            if Folder(path).names() == [UNFINISHED]:
                file.truncate(0)
                file.write(json.dumps(job))
                file.flush()
            earlier = Folder(path).json(UNFINISHED)
            if changed := [key for key in job if earlier.get(key) != job[key]]:
                raise Error(
                    f"{path} holds an unfinished conversion with another {' and '.join(changed)}. "
                    "Repeat that command to complete it, or choose a new folder."
                )
            yield Output(path)
            marker.unlink()
    except OSError as error:
        raise Error(
            f"Cannot write to {path}: {error.strerror or error}. "
            "Put that right and run the same command again; it resumes."
        ) from None


def shard_header(tensors: Sequence[Tensor]) -> bytes:
    """The start of a safetensors file whose data is these tensors in order."""
    header: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    at = 0
    for tensor in tensors:
        span = [at, at + tensor.nbytes]
        header[tensor.name] = {"dtype": tensor.type, "shape": tensor.shape, "data_offsets": span}
        at += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
