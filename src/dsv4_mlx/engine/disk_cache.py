"""The prefix cache's folder, within a size budget. Several processes can share it.

There is no index and no lock. A file appears whole by a rename, its time of change is the time of
its last use, and any file may vanish at any moment.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import time
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from ..errors import CacheWarning, Error
from ..hooks import TRANSIENT
from ..ops.cursor import RING_SLACK
from ..progress import amount
from . import cache_file
from .sequence import CachedSequence, PrefixKey

_ENTRY = r"dsv4-[0-9a-f]{32}\.safetensors"
_PARTIAL = rf"\.{_ENTRY}\.\w+{re.escape(cache_file.PARTIAL)}"
_ABANDONED_SECONDS = 600
_LARGE = 64 << 20
_STALE_SHARE = 64
"""A large entry is written again only once it lacks this fraction of its tokens, to spare SSDs."""
_PENDING_WRITES = 3
"""Each holds a whole file in memory. With more than this, the next one waits for the disk."""


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str], budget: int) -> None:
        self.folder, self.budget = path_of(folder).absolute(), budget
        self._seen: dict[tuple[Path, int, int], tuple[PrefixKey, str] | None] = {}
        """By path, inode and size. None for a file that is of no use."""
        self._warned: set[object] = set()
        self._writer = ThreadPoolExecutor(1, "dsv4-store")
        self._writes: deque[Future[None]] = deque()
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise Error(
                f"The cache folder {self.folder} cannot be made: {error.strerror}. Choose another."
            ) from None
        except OSError as error:
            self._cannot_write(error)

    def best(
        self, tokens: np.ndarray, salt: str, fingerprint: str, beyond: int
    ) -> tuple[CachedSequence, int] | None:
        """The entry that saves reading the most of `tokens`, if that is more than `beyond`."""
        entries = self._entries()
        reaches = [(key.reach(tokens, salt), path) for path, (key, _) in entries.items()]
        foreign = None
        for claimed, path in sorted(reaches, reverse=True):
            if claimed <= beyond:
                break
            if entries[path][1] != fingerprint:
                foreign = foreign or path
                continue
            try:
                sequence = cache_file.read(path, fingerprint)
            except (Error, OSError) as error:
                self._skip(path, error)
                self._seen = self._seen | {key: None for key in self._seen if key[0] == path}
                continue
            if (reach := sequence.prefix_key().reach(tokens, salt)) > beyond:
                _touch(path)
                return sequence, reach
        if foreign:
            self._skip(foreign, cache_file.foreign(), key=entries[foreign][1])
        return None

    def keep(self, sequence: CachedSequence, fingerprint: str, wait: bool = True) -> None:
        """Write `sequence`, unless it is as good as there. A failure is only a warning.

        Unless the caller is to `wait`, it is copied out here and another thread writes it.
        """
        self.flush(0 if wait else _PENDING_WRITES)
        prefix_key, mark = sequence.prefix_key(), sequence.checkpoint
        tokens, salt = prefix_key.tokens, prefix_key.salts[-1][1]
        if not prefix_key.reach(tokens, salt):
            return  # It is empty, or the steering changed on the way.
        if salt.startswith(TRANSIENT):
            return  # It was read under an edit, and nothing after that block could use it.
        ours = {path: o for path, (o, made_by) in self._entries().items() if made_by == fingerprint}
        slack = len(tokens) // _STALE_SHARE if sequence.nbytes > _LARGE else 0
        wanted = [tokens, tokens[: mark.length]] if mark else [tokens]
        for path, other in ours.items():
            if all(other.reach(each, salt) >= len(each) - slack for each in wanted):
                return _touch(path)
        name = repr((fingerprint, prefix_key.salts, prefix_key.spans)).encode() + tokens.tobytes()
        path = self.folder / f"dsv4-{xxhash.xxh3_128_hexdigest(name)}.safetensors"
        if (least := sequence.least_bytes) > self.budget:
            return self._too_large(least)
        if wait:
            write = partial(cache_file.write, path, sequence, fingerprint)
            return self._add(path, write, prefix_key, ours)
        # MLX is used on this thread alone.
        cache_file.dump(copy := io.BytesIO(), sequence, fingerprint)
        write = partial(cache_file.place, path, lambda file: file.write(copy.getbuffer()))
        self._writes.append(self._writer.submit(self._add, path, write, prefix_key, ours))

    def flush(self, leave: int = 0) -> None:
        """Wait for the writes that are under way, but for the latest `leave` of them."""
        while len(self._writes) > leave:
            self._writes.popleft().result()

    def _add(
        self, path: Path, write: Callable[[], None], key: PrefixKey, ours: dict[Path, PrefixKey]
    ) -> None:
        tokens, salt = key.tokens, key.salts[-1][1]
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self._sweep()
            self._redate()
            write()
            _touch(path)
            self._seen = {at: seen for at, seen in self._seen.items() if at[0] != path}
            if (size := path.stat().st_size) > self.budget:
                path.unlink()
                return self._too_large(size)
        except FileNotFoundError:
            return  # Another process made room.
        except OSError as error:
            return self._cannot_write(error)
        for older, other in ours.items():
            # Earlier turns of this conversation go first, or they would push out all the others.
            prompt = other.spans[-1][1] - RING_SLACK if other.spans else 0
            if len(other.tokens) < len(tokens) and 0 < prompt <= other.shared(tokens, salt):
                _touch(older, 0)
        self._evict()

    def _files(self, pattern: str) -> dict[Path, os.stat_result]:
        found = {}
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            for entry in entries:
                if re.fullmatch(pattern, entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(OSError):
                        found[Path(entry.path)] = entry.stat()
        return found

    def _entries(self) -> dict[Path, tuple[PrefixKey, str]]:
        # The writing thread may replace `_seen` meanwhile.
        known, seen = self._seen, {}
        for path, status in self._files(_ENTRY).items():
            key = (path, status.st_ino, status.st_size)
            try:
                seen[key] = known[key] if key in known else cache_file.peek(path)
            except (Error, OSError) as error:
                seen[key] = None
                self._skip(path, error)
        self._seen = seen
        return {key[0]: entry for key, entry in seen.items() if entry}

    def _sweep(self) -> None:
        """Remove what killed processes left half written."""
        for path, status in self._files(_PARTIAL).items():
            if abs(time.time() - status.st_mtime) > _ABANDONED_SECONDS:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _redate(self) -> None:
        """Files dated in the future, by a copy or a wrong clock, would outlive every new one."""
        now, files = time.time_ns(), self._files(_ENTRY)
        ahead = [path for path in files if files[path].st_mtime_ns > now]
        for age, path in enumerate(sorted(ahead, key=lambda path: -files[path].st_mtime_ns), 1):
            _touch(path, now - age * 10**9)

    def _evict(self) -> None:
        files, total = self._files(_ENTRY), 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            total += files[path].st_size
            if total > self.budget:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _skip(self, path: Path, error: Exception, key: object = None) -> None:
        if path.exists():
            self._warn(key or path, f"Skipping {path}. {error}")

    def _too_large(self, size: int) -> None:
        self._warn(
            "budget",
            f"A cache of {amount(size)} does not fit the {amount(self.budget)} allowed in "
            f"{self.folder}, so it stays in memory only. Raise cache_bytes (--cache-gb).",
        )

    def _cannot_write(self, error: OSError) -> None:
        self._warn(
            error.errno,
            f"The cache cannot be written to {self.folder} ({error.strerror}), so it stays in "
            "memory only. Make room there, or choose another folder.",
        )

    def _warn(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, CacheWarning, stacklevel=2)


def path_of(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise Error(f"{path!r:.80} is not a path. Pass a string or a pathlib.Path.")
    return Path(path).expanduser()


def _touch(path: Path, nanoseconds: int | None = None) -> None:
    # The file system's own clock can be too coarse to order two quick uses.
    when = time.time_ns() if nanoseconds is None else nanoseconds
    with contextlib.suppress(OSError):
        os.utime(path, ns=(when, when))
