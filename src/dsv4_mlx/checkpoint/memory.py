"""How much memory a model needs, and how much this machine can give it."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from ..errors import Error
from ..models import Model
from ..progress import amount
from .matching import Entry

OVERRIDE = "DSV4_MEMORY_GB"


class Capacity(NamedTuple):
    nbytes: float
    what: str
    """Where the limit comes from, for messages."""
    raised: float = 0
    """On a Mac, the larger limit that `command` sets. It still leaves memory for the system."""

    @property
    def command(self) -> str:
        return f"sudo sysctl iogpu.wired_limit_mb={int(self.raised) >> 20}"


def capacity() -> Capacity:
    if text := os.environ.get(OVERRIDE):
        try:
            gigabytes = float(text)
        except ValueError:
            gigabytes = math.nan
        if not 0 < gigabytes < 1e9:
            raise Error(f"{OVERRIDE} is {text!r}. Set it to a number of gigabytes, such as 120.")
        return Capacity(gigabytes * 1e9, f"set by {OVERRIDE}")
    device = mx.device_info() if mx.default_device().type == mx.gpu else {}
    if "max_recommended_working_set_size" in device:
        share, total = int(device["max_recommended_working_set_size"]), int(device["memory_size"])
        raised = total - max(min(8 << 30, total // 4), total // 16)
        what = f"what macOS lets the GPU use, of {amount(total)}"
        return Capacity(share, what, raised if raised > share + (1 << 28) else 0)
    if "total_memory" in device:
        return Capacity(float(device["total_memory"]), "the GPU's memory")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Capacity(min(physical, _container_limit()), "main memory")


def _container_limit() -> float:
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return math.inf


def entry_bytes(entry: Entry) -> int:
    return sum(plane.nbytes for plane in entry.outline().planes)


def cache_bytes(model: Model, context: int) -> int:
    """The KV cache of one sequence of `context` tokens.

    Sliding windows and compressor state are of fixed size; compressed KV and indexer keys grow.
    """
    layouts = [model.layout(layer) for layer in model.layers]
    fixed = sum(array.nbytes for layout in layouts for array in layout.empty(1).values())
    return fixed + math.ceil(context * sum(layout.bytes_per_token for layout in layouts))


def require_room(label: str, weights: int, cache: int, instead: str) -> None:
    """Refuse what cannot fit, since trying would end in swapping or an OOM kill."""
    room = capacity()
    if weights + cache > room.nbytes:
        more = f" and {amount(cache)} for a short cache" if cache else ""
        if weights + cache <= room.raised:
            instead += f" Or raise the GPU's share with `{room.command}`."
        raise Error(
            f"{label} needs {amount(weights)} for its weights{more}, but this machine has "
            f"{amount(room.nbytes)} ({room.what}). {instead} "
            f"To try anyway, set {OVERRIDE}={math.ceil((weights + cache) / 1e9)}."
        )
