"""Estimates how fast a streamed model decodes, from the speeds of a machine's disk and memory."""

from __future__ import annotations

import mmap
import os
import random
import time
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..checkpoint.tensors import Tensor
from ..errors import Error
from .files import File, bypass_page_cache, open_files
from .jobs import READERS, Batch
from .sources import PIECE_BYTES

_HASHED_HITS = {0: 0, 0.1: 0.59, 0.5: 0.9, 1: 1}
"""The hit rate for each share of the experts in memory, as other engines report it for Flash."""
_SCORED_HITS = {0: 0, 0.1: 0.61, 0.29: 0.9, 0.35: 0.92, 0.5: 0.98, 1: 1}
"""The same for V4.1, which has no layers that route by token id, and so misses less."""
_BANDWIDTH_USED = 0.5
"""A decode step reads its weights at about this share of the memory's speed."""
_ROUTER_SECONDS = 2e-4
"""For the host to wait for one layer's routing."""

_TRIAL_PIECES = 256
_TRIAL_SECONDS = 0.5


class Token(NamedTuple):
    """What one decode step reads."""

    nbytes: float
    expert_bytes: float
    """The part of `nbytes` that is routed experts."""
    layers: int
    hashed: bool

    def hit_rate(self, share_kept: float) -> float:
        known = _HASHED_HITS if self.hashed else _SCORED_HITS
        return float(np.interp(share_kept, list(known), list(known.values())))

    def resident_seconds(self, memory_speed: float) -> float:
        return self.nbytes / (_BANDWIDTH_USED * memory_speed)

    def streaming_seconds(self, share_kept: float, disk_speed: float) -> float:
        """What streaming adds to `resident_seconds`. Speeds are in bytes a second."""
        missed = (1 - self.hit_rate(share_kept)) * self.expert_bytes
        return missed / disk_speed + self.layers * _ROUTER_SECONDS


def disk_speed(folder: Path, tensors: list[Tensor]) -> float:
    """Bytes a second, for random pieces of those tensors that are read as misses are."""
    files = open_files(folder, tensors)
    pieces: list[tuple[File, int, int]] = []
    chance = random.Random()
    for tensor in chance.choices(tensors, [each.nbytes for each in tensors], k=_TRIAL_PIECES):
        count = min(PIECE_BYTES, tensor.nbytes)
        offset = tensor.offset + count * chance.randrange(tensor.nbytes // count)
        pieces.append((files[tensor.file], offset, count))
    pieces = list(dict.fromkeys(pieces))  # A second read of one could come from a cache.
    for file, offset, count in pieces:
        file.forget(offset, count)
    done, started = 0, time.perf_counter()
    for at in range(0, len(pieces), 2 * READERS.count):
        some = pieces[at : at + 2 * READERS.count]
        Batch(partial(File.read, *piece) for piece in some).start().wait()
        done += sum(count for *_, count in some)
        if time.perf_counter() - started > _TRIAL_SECONDS:
            break
    return done / (time.perf_counter() - started)


def empty_disk_speed(folder: Path) -> float | None:
    """The same for a model that is not downloaded yet, from a temporary file on its disk.

    None if no such file can be written there.
    """
    folder = next(each for each in (folder, *folder.parents) if each.exists())
    piece, size = mmap.mmap(-1, PIECE_BYTES), _TRIAL_PIECES // 2 * PIECE_BYTES
    piece.write(os.urandom(PIECE_BYTES))  # In whole pages, as an uncached write must be.
    try:
        with NamedTemporaryFile(dir=folder, prefix=".dsv4-", buffering=0) as file:
            bypass_page_cache(file.fileno())
            for _ in range(size // PIECE_BYTES):
                file.write(piece)
            os.fsync(file.fileno())
            return disk_speed(folder, [Tensor("", "U8", (size,), size, Path(file.name).name)])
    except (OSError, Error):
        return None


def memory_speed() -> float | None:
    """Bytes a second that the GPU moves. None on the CPU, which arithmetic limits instead."""
    if mx.default_device().type != mx.gpu:
        return None
    mx.eval(values := mx.ones(1 << 26))
    times = []
    for _ in range(5):
        started = time.perf_counter()
        mx.eval([mx.negative(values) for _ in range(4)])
        times.append((time.perf_counter() - started) / 4)
    return 2 * values.nbytes / min(times)
