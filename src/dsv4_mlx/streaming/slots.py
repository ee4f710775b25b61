"""Slots for experts of one layout, and the reads and copies that fill them."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from ..formats.matrix import Matrix
from ..models import Model
from ..progress import amount
from .buffers import Buffer
from .jobs import Batch, Job
from .sources import PIECE_BYTES, Files, LayerExperts

_PIECES = 8


@dataclass
class Counters:
    """An expert is a hit or a miss once for each pass that uses it, however many tokens do."""

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    wait_seconds: float = 0.0
    """For which the model's thread waited for reads."""

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(now - vars(earlier)[key] for key, now in vars(self).items()))

    def __str__(self) -> str:
        return (
            f"{self.hits / max(self.hits + self.misses, 1):.0%} expert cache hits, "
            f"{amount(self.bytes_read)} read, {self.wait_seconds:.1f} s waited"
        )


def reads_of(model: Model) -> Counters:
    """Since it was loaded. A resident model has none."""
    return model.streaming.counters() if model.streaming else Counters()


class Slots:
    """Three stacks that the expert kernels index by slot, as they would index a layer by expert."""

    def __init__(self, like: LayerExperts, count: int, buffer: type[Buffer]) -> None:
        self.count = count
        self._formats = [stack.outline.format for stack in like.stacks]
        self.planes = [
            [buffer(mx.zeros((count, *p.shape[1:]), p.dtype)) for p in stack.outline.planes]
            for stack in like.stacks
        ]
        """Of w1, w3 and w2."""

    def matrices(self, part: slice | mx.array | None = None) -> list[Matrix]:
        pairs = zip(self._formats, self.planes, strict=True)
        whole = [Matrix(format, tuple(p.array for p in planes)) for format, planes in pairs]
        return whole if part is None else [matrix.select(part) for matrix in whole]

    def copies(self, slots: np.ndarray, source: Slots, held: np.ndarray) -> Iterator[Job]:
        """The jobs that copy the slots `held` of `source` to `slots` here."""
        for ours, theirs in zip(self.planes, source.planes, strict=True):
            for to, plane in zip(ours, theirs, strict=True):
                size = to.array.nbytes // self.count
                for slot, other in zip(slots.tolist(), held.tolist(), strict=True):
                    yield partial(to.copy, slot * size, size, plane, other * size)


class Load:
    """Experts of one layer on their way into slots. Nothing may read those before `finish`."""

    def __init__(
        self,
        files: Files,
        layer: LayerExperts,
        experts: np.ndarray,
        into: Slots,
        slots: np.ndarray,
        copies: Iterable[Job] = (),
    ) -> None:
        self.experts, self.into, self.slots = experts, into, slots
        self._files = [files[name] for name in layer.files] if len(experts) else []
        # Each read takes turns for Python's lock, so there are no more than keep the disk busy.
        piece = max(PIECE_BYTES, len(experts) * layer.slot_bytes // _PIECES)
        reads = [
            read
            for stack, planes in zip(layer.stacks, into.planes, strict=True)
            for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True)
            for read in stack.reads(files, expert, planes, slot, piece)
        ]
        self.sizes = [nbytes for _, nbytes in reads]
        self._batch = Batch([*(job for job, _ in reads), *copies])

    def start(self) -> None:
        self._check_files()
        self._batch.start()

    def finish(self, counters: Counters) -> None:
        started = time.perf_counter()
        self._batch.wait()
        self._check_files()
        counters.wait_seconds += time.perf_counter() - started
        counters.misses += len(self.experts)
        counters.bytes_read += sum(self.sizes)

    def cancel(self) -> None:
        self._batch.cancel()

    def _check_files(self) -> None:
        for file in self._files:
            file.check()
