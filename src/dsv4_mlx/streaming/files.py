"""The checkpoint's files, kept open, and checked for changes for as long as the model runs."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from ..checkpoint.tensors import Tensor
from ..errors import Error

DISK_BLOCK = 4096
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 << 20
"""A read into one of these is a single request to the disk. NumPy asks for them from 4 MB on."""

_local = threading.local()


def huge_pages(count: int) -> np.ndarray:
    """At least so many bytes, from the start of a huge page to the end of one."""
    size = -(-count // _HUGE_PAGE) * _HUGE_PAGE
    room = np.empty(size + _HUGE_PAGE, np.uint8)
    return room[-room.ctypes.data % _HUGE_PAGE :][:size]


def _own_pages(count: int) -> np.ndarray:
    if len(getattr(_local, "pages", ())) < count:
        _local.pages = huge_pages(count)
    return _local.pages[:count]


class File:
    """Another file in its place would give wrong tokens, so any change to it is an error."""

    def __init__(self, path: Path, tensors: list[Tensor]) -> None:
        self.path = path.absolute()
        self._sampled = tensors[:: -(-len(tensors) // _SAMPLES)]
        self._descriptor, self._end = -1, max(tensor.offset + tensor.nbytes for tensor in tensors)
        # The identity is its size, when it was last written, and a digest of some of its experts.
        self.identity, self._seen = self._open()

    def read_into(self, into: np.ndarray, offset: int) -> None:
        """Any thread may call this and `read`. Trust the bytes only after a later `check`."""
        # Linux refuses an uncached read that is not aligned, and macOS takes it through its cache.
        if (offset | len(into) | into.ctypes.data) % DISK_BLOCK:
            np.copyto(into, self.read(offset, len(into)))
        else:
            self._fill(into, offset, len(into))

    def read(
        self, offset: int, count: int, room: Callable[[int], np.ndarray] = _own_pages
    ) -> np.ndarray:
        """Those bytes, in pages from `room`, which the calling thread's next read uses again."""
        skipped = offset % _PAGE
        pages = room(-(-(skipped + count) // _PAGE) * _PAGE)
        self._fill(pages, offset - skipped, skipped + count)
        return pages[skipped : skipped + count]

    def _fill(self, into: np.ndarray, offset: int, needed: int) -> None:
        done = 0
        try:
            while done < needed:
                if not (count := os.preadv(self._descriptor, [into[done:].data], offset + done)):
                    raise self._changed("has been cut short")
                done += count
        except OSError as error:
            raise self._unreadable(error) from None

    def check(self) -> None:
        """Raise unless it is as it was at first. A disk that is back is opened again."""
        try:
            if _stamp(os.stat(self.path)) == self._seen:
                return
        except OSError as error:
            raise self._unreadable(error) from None
        # Remounting, chmod and backups change a stamp too, but leave the identity alone.
        self._seen = ()
        identity, stamp = self._open()
        if identity != self.identity:
            raise self._changed("has been changed or replaced")
        self._seen = stamp

    def _open(self) -> tuple[tuple[int, int, str], tuple[int, ...]]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            if self._descriptor < 0:
                self._descriptor = descriptor
                weakref.finalize(self, os.close, descriptor)
            else:
                # Under the same number, since other threads may be reading.
                os.dup2(descriptor, self._descriptor, inheritable=False)
                os.close(descriptor)
            bypass_page_cache(self._descriptor)
            status, digest = os.fstat(self._descriptor), xxhash.xxh3_128()
        except OSError as error:
            raise self._unreadable(error) from None
        if status.st_size < self._end:
            raise self._changed("has been cut short")
        for tensor in self._sampled:
            middle, count = tensor.nbytes // 2, min(_SAMPLE_BYTES, -(-tensor.nbytes // 2))
            digest.update(self.read(tensor.offset + middle, count).data)
        return (status.st_size, status.st_mtime_ns, digest.hexdigest()), _stamp(status)

    def forget(self, offset: int = 0, count: int = 0) -> None:
        """Drop a range, or all, from the page cache, so that reading it times the disk."""
        if sys.platform == "linux":
            os.posix_fadvise(self._descriptor, offset, count, os.POSIX_FADV_DONTNEED)

    def _changed(self, how: str) -> Error:
        self._seen = ()
        return Error(
            f"{self.path} {how} since the model was loaded, and its experts are read from there. "
            "Put the original file back, with its date, or load the model again."
        )

    def _unreadable(self, error: OSError) -> Error:
        self._seen = ()
        return Error(
            f"Cannot read the model's experts from {self.path}: {error.strerror}. "
            "Reconnect the disk or put the file back, and try again."
        )


def open_files(folder: Path, tensors: Iterable[Tensor]) -> dict[str, File]:
    """The files that hold those tensors, by name."""
    held: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        held.setdefault(tensor.file, []).append(tensor)
    return {name: File(folder / name, held[name]) for name in sorted(held)}


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def bypass_page_cache(descriptor: int) -> None:
    """The pool is the cache. A second copy would cost time, and squeeze other programs."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    else:
        with contextlib.suppress(OSError):  # Some file systems have no such mode.
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
