"""Tensors as file headers list them, and the readers that turn them into arrays."""

from __future__ import annotations

import io
import json
import math
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import mlx.core as mx

from ..errors import Error
from ..formats.matrix import TYPE_NAMES

_CHUNK_BYTES = 16 << 20
_THREADS = 16


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int
    file: str = ""
    offset: int = 0


Reader = Callable[[Sequence[Tensor], mx.Dtype, tuple[int, ...]], mx.array]
"""The bytes of some tensors, end to end, as one array of the given type and shape."""


def blank(tensors: Sequence[Tensor], dtype: mx.Dtype, shape: tuple[int, ...]) -> mx.array:
    """A reader that gives lazy zeros, for working out shapes and sizes without I/O."""
    return mx.zeros(shape, dtype)


def from_arrays(arrays: Mapping[str, mx.array]) -> Reader:
    """A reader of what `mx.load` returned, as lazy as those arrays are."""

    def read(tensors: Sequence[Tensor], dtype: mx.Dtype, shape: tuple[int, ...]) -> mx.array:
        # NVFP4's global scales are scalars, which cannot be concatenated.
        parts = [arrays[t.name] if t.shape else arrays[t.name][None] for t in tensors]
        return mx.concatenate(parts).view(dtype).reshape(shape)

    return read


def from_disk(folder: Path) -> Reader:
    """An eager reader, which reads from the file straight into each array's buffer.

    Experts are stacked as they are read, with no second copy, and no GPU work waits on a disk.
    """

    def read(tensors: Sequence[Tensor], dtype: mx.Dtype, shape: tuple[int, ...]) -> mx.array:
        file = _Gathered(folder, tensors, dtype, shape)
        arrays = mx.load(cast(BinaryIO, file), format="safetensors")
        assert isinstance(arrays, dict)
        mx.eval(arrays)
        if file.failure is not None:
            raise file.failure
        return arrays["data"]

    return read


class _Gathered(io.RawIOBase):
    """Byte ranges of files, presented as a safetensors file of one tensor.

    Only `mx.load` lets a read land in MLX's memory. `mx.array` would copy, and on CUDA it would
    also leave the weights in managed memory.
    """

    def __init__(
        self, folder: Path, tensors: Sequence[Tensor], dtype: mx.Dtype, shape: tuple[int, ...]
    ) -> None:
        self._folder, self._tensors, self._at = folder, tensors, 0
        self._nbytes = math.prod(shape) * dtype.size
        assert self._nbytes == sum(tensor.nbytes for tensor in tensors)
        entry = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": [0, self._nbytes]}
        text = json.dumps({"data": entry}).encode()
        self._header = struct.pack("<Q", len(text)) + text
        self.failure: Error | None = None
        """Kept for the caller, since MLX may read on a thread of its own."""

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, len(self._header) + self._nbytes)[whence]
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._at < len(self._header):
            buffer[:] = self._header[self._at : self._at + len(buffer)]
        else:
            self._gather(buffer)
        self._at += len(buffer)
        return len(buffer)

    def _gather(self, buffer: memoryview) -> None:
        chunks, at = [], 0
        for tensor in self._tensors:
            for start in range(0, tensor.nbytes, _CHUNK_BYTES):
                stop = min(start + _CHUNK_BYTES, tensor.nbytes)
                chunks.append((tensor, start, buffer[at + start : at + stop]))
            at += tensor.nbytes
        if len(buffer) <= _CHUNK_BYTES:
            for chunk in chunks:
                self._fill(*chunk)
        else:
            # One thread saturates neither an SSD nor the page faults of a fresh buffer.
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self._fill, *zip(*chunks, strict=True)))

    def _fill(self, tensor: Tensor, start: int, into: memoryview) -> None:
        path = self._folder / tensor.file
        try:
            with path.open("rb") as file:
                file.seek(tensor.offset + start)
                if file.readinto(into) == len(into):
                    return
            reason = "the file ends early"
        except OSError as error:
            reason = error.strerror or str(error)
        self.failure = Error(
            f"Cannot read {tensor.name} from {path}: {reason}. "
            "Check the disk, and that nothing is still writing that file."
        )
