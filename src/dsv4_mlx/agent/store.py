"""The folder in which a conversation and its caches are kept."""

from __future__ import annotations

import contextlib
import time
import warnings
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from ..engine.session import Session
from ..errors import CacheWarning, Error
from .conversation import Conversation
from .workspace import PARTIAL, replace_file

CONVERSATION = "agent.json"
CACHE = "cache.safetensors"
HEAD = "head.safetensors"
"""The cache of the system prompt alone, from which a compacted conversation starts."""


class Store:
    """Files are replaced in one step. Caches are matched by prefix, so an old one is harmless."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, FileLock(folder / "lock", timeout=0)

    @classmethod
    def create(cls, folder: Path) -> Store:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            taken = any(path.name != "lock" for path in folder.iterdir())
        except OSError as error:
            raise Error(
                f"Cannot save in {folder}: {error.strerror}. Give another --save."
            ) from None
        if taken:
            raise Error(f"{folder} is not empty. Give another --save, or go on with --resume.")
        return cls(folder)

    def __enter__(self) -> Store:
        try:
            self._lock.acquire()
        except Timeout:
            raise Error(f"Another dsv4 agent is using {self.folder}. End that one first.") from None
        for left_by_a_kill in self.folder.glob(f".*{PARTIAL}"):
            left_by_a_kill.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def read(self) -> Conversation:
        try:
            return Conversation.from_json((self.folder / CONVERSATION).read_bytes())
        except (OSError, ValueError, TypeError, RecursionError, Error) as error:
            raise Error(
                f"Cannot resume {self.folder}: {str(error).rstrip('.')}. "
                "Give a folder that dsv4 agent wrote."
            ) from None

    def write(self, conversation: Conversation) -> None:
        try:
            replace_file(self.folder / CONVERSATION, conversation.to_json(), 0o600)
        except OSError as error:
            raise Error(
                f"Cannot save the conversation in {self.folder}: {error.strerror}. "
                "Free some space or restore the folder, and go on."
            ) from None

    def write_cache(self, session: Session, name: str) -> None:
        try:
            session.save(self.folder / name)
        except Error as error:
            warnings.warn(f"The cache is not saved. {error}", CacheWarning, stacklevel=1)

    def read_cache(self, session: Session, name: str) -> bool:
        try:
            session.load(self.folder / name)
        except Error as error:
            warnings.warn(f"Some tokens will be read again. {error}", CacheWarning, stacklevel=1)
            return False
        return True

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()


def new_folder(working: Path) -> Path:
    now = time.time_ns()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now // 10**9))
    return _project(working) / f"{stamp}-{now // 1000 % 10**6:06}"


def latest_folder(working: Path) -> Path:
    if not (found := list(_project(working).glob(f"*/{CONVERSATION}"))):
        raise Error(f"No conversation is saved for {working}. Give --resume its folder.")
    return max(found, key=lambda path: path.stat().st_mtime_ns).parent


def prune_caches(budget: float, keep: Path) -> None:
    """Delete the oldest caches beyond `budget` bytes. Their conversations can still be resumed."""
    found = []
    for path in (path for name in (CACHE, HEAD) for path in _home().glob(f"*/*/{name}")):
        with contextlib.suppress(FileNotFoundError):  # Another agent may be pruning too.
            found.append((path.stat(), path))
    for status, path in sorted(found, key=lambda entry: -entry[0].st_mtime_ns):
        if (budget := budget - status.st_size) < 0 and path.parent != keep.resolve():
            with contextlib.suppress(Timeout), FileLock(path.with_name("lock"), timeout=0):
                path.unlink(missing_ok=True)


def _home() -> Path:
    return (Path.home() / ".dsv4" / "agent").resolve()


def _project(working: Path) -> Path:
    return _home() / f"{working.name[:40]}-{xxhash.xxh32_hexdigest(bytes(working))}"
