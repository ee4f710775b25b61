"""Where each routed expert is in the files, and the jobs that bring it into a slot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from ..checkpoint.build import require_now
from ..checkpoint.matching import Entry
from ..checkpoint.tensors import Tensor
from ..formats.blocks import UNMOVED, BlockFormat
from ..formats.matrix import Matrix
from .buffers import Buffer
from .files import DISK_BLOCK, File
from .jobs import Batch, Job, Threads

MATRICES = ("w1", "w3", "w2")
PIECE_BYTES = 1 << 20
"""About how much the smallest read takes. Even a single miss is split over several threads."""

_REPACKER = Threads(1, "dsv4-repack")
"""One thread, since MLX gives each thread that it runs on a GPU queue of its own."""

Files = Mapping[str, File]
Reads = Iterator[tuple[Job, int]]
"""Jobs, each with how many bytes it reads."""


class Stack:
    """One of a layer's three matrices, for all its experts, as a checkpoint stores it."""

    def __init__(self, entry: Entry) -> None:
        format = UNMOVED.get(entry.stored.format, entry.stored.format)
        self.entry = replace(entry, stored=replace(entry.stored, format=format))
        self.count = entry.slot.shape[0]
        self.outline = self._alone(0).outline()
        """A stack of one expert, as lazy zeros."""
        self._rows = self.outline.rows
        self._widths = [plane.nbytes // self._rows for plane in self.outline.planes]
        """The bytes in a row of each plane."""
        self._verbatim = self.entry.stored.verbatim

    def reads(
        self, files: Files, expert: int, planes: Sequence[Buffer], slot: int, piece: int
    ) -> Reads:
        """What puts that expert into `planes`, in reads of about `piece` bytes."""
        format, first = self.entry.stored.format, slot * self._rows
        if self._verbatim:
            for name, plane, width in zip(self._verbatim, planes, self._widths, strict=True):
                for file, offset, row, count in self._pieces(files, name, expert, width, piece):
                    start = (first + row) * width
                    yield partial(plane.read, start, count * width, file, offset), count * width
        elif isinstance(format, BlockFormat) and format.arrange is None:
            width = sum(self._widths)
            for file, offset, row, count in self._pieces(files, "weight", expert, width, piece):
                job = partial(self._read_blocks, format, file, offset, planes, first + row, count)
                yield job, count * width
        else:
            alone = self._alone(expert)
            nbytes = sum(tensor.nbytes for tensor in alone.stored.tensors)
            yield partial(_read_and_repack, files, alone, planes, slot), nbytes

    def _pieces(
        self, files: Files, name: str, expert: int, width: int, piece: int
    ) -> Iterator[tuple[File, int, int, int]]:
        """The file, offset, first row and number of rows of each read of a stored plane."""
        tensor, rows = self._part(name, expert), self._rows
        start = tensor.offset + (self.entry.half or 0) * rows * width
        # Pieces are whole disk blocks, so those of an aligned tensor need no copy.
        unit = DISK_BLOCK // math.gcd(DISK_BLOCK, width)
        step = -(-rows // (unit * max(round(rows * width / piece), 1))) * unit
        for row in range(0, rows, step):
            yield files[tensor.file], start + row * width, row, min(step, rows - row)

    def _read_blocks(
        self,
        format: BlockFormat,
        file: File,
        offset: int,
        planes: Sequence[Buffer],
        row: int,
        count: int,
    ) -> None:
        """`BlockFormat.from_gguf` in NumPy, whose copies do not hold the GIL."""
        blocks = file.read(offset, count * sum(self._widths)).reshape(count, -1, format.nbytes)
        parts = [blocks[..., part] for part in format.parts]
        by_plane = [parts] if len(planes) == 1 else [[part] for part in parts]
        for plane, width, ours in zip(planes, self._widths, by_plane, strict=True):
            plane.write(row * width, count * width, partial(_join, ours))

    def _alone(self, expert: int) -> Entry:
        stored = self.entry.stored
        members = {name: [self._part(name, expert)] for name in stored.members}
        return replace(
            self.entry, stored=replace(stored, members=members, shape=(1, *stored.shape[1:]))
        )

    def _part(self, name: str, expert: int) -> Tensor:
        """That expert's part of a stored plane."""
        tensors = self.entry.stored.members[name]
        if len(tensors) > 1:
            return tensors[expert]
        (whole,) = tensors
        if math.prod(whole.shape) == 1:
            return whole  # One scale for the whole stack.
        size, shape = whole.nbytes // self.count, (whole.shape[0] // self.count, *whole.shape[1:])
        return Tensor(whole.name, whole.type, shape, size, whole.file, whole.offset + expert * size)


def _join(parts: list[np.ndarray], into: np.ndarray) -> None:
    """Put parts of `[rows, blocks, n]` bytes one after the other in each row."""
    rows, start = into.reshape(len(parts[0]), -1), 0
    for part in parts:
        # As single elements, a block's bytes are copied together and not one by one.
        element = f"V{part.shape[2]}"
        place = rows[:, start : (start := start + part[0].size)]
        np.copyto(place.view(element), part.view(element)[..., 0])


def _read_and_repack(files: Files, alone: Entry, planes: Sequence[Buffer], slot: int) -> None:
    """For formats whose bits the loader rearranges: its own MLX code, on one expert."""
    stored = {tensor.name: np.empty(tensor.nbytes, np.uint8) for tensor in alone.stored.tensors}
    for tensor in alone.stored.tensors:
        files[tensor.file].read_into(stored[tensor.name], tensor.offset)
    made: list[np.ndarray] = []

    def read(tensors: Sequence[Tensor], dtype: mx.Dtype, shape: tuple[int, ...]) -> mx.array:
        return mx.array(stored[tensors[0].name]).view(dtype).reshape(shape)

    def repack() -> None:
        matrix: Matrix = alone.read(read, require_now)
        mx.eval(arrays := [plane.view(mx.uint8) for plane in matrix.planes])
        made.extend(map(np.asarray, arrays))

    Batch([repack]).start(_REPACKER).wait()
    for plane, values in zip(planes, made, strict=True):
        plane.put(slot * values.nbytes, values)


class LayerExperts:
    """The routed experts of one layer."""

    def __init__(self, stacks: list[Stack]) -> None:
        self.stacks, self.count = stacks, stacks[0].count
        outlines = [stack.outline for stack in stacks]
        self.layout = repr([(m.format, [(p.shape, p.dtype) for p in m.planes]) for m in outlines])
        """Layers with the same one share a pool."""
        self.slot_bytes = sum(plane.nbytes for matrix in outlines for plane in matrix.planes)
        self.nbytes = self.count * self.slot_bytes

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for stack in self.stacks for tensor in stack.entry.stored.tensors]

    @cached_property
    def files(self) -> set[str]:
        return {tensor.file for tensor in self.tensors}


def is_streamed(entry: Entry) -> bool:
    """A drafter's experts stay in memory: they are few, and every round of drafts needs them."""
    return entry.slot.routed and entry.slot.path.startswith("layers.")


def layers_of(entries: list[Entry]) -> list[LayerExperts]:
    found: dict[int, dict[str, Entry]] = {}
    for entry in filter(is_streamed, entries):
        found.setdefault(int(entry.slot.path.split(".")[1]), {})[entry.slot.key] = entry
    return [LayerExperts([Stack(found[n][key]) for key in MATRICES]) for n in sorted(found)]
