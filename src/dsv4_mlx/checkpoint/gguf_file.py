"""Parses the header of one GGUF file. Every count is checked against a limit before it is used."""

from __future__ import annotations

import math
import struct
from typing import IO, Any, NamedTuple

from ..errors import Error
from ..formats.blocks import GGUF_FORMATS, block_size
from .folder import Folder, cut_short, damaged
from .tensors import Tensor

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_TYPES = ("F32", "F16", "BF16", "I8", "I32", "I64", *GGUF_FORMATS)

# The size of a 100 GB file is no useful limit, so these are fixed, far above any real header's.
_MAX_HEADER = 64 << 20
_MAX_ENTRIES = 1 << 16
_MAX_ITEMS = 1 << 20
_MAX_NAME = 1 << 10
_READ_AHEAD = 1 << 20


class TensorInfo(NamedTuple):
    """A tensor's entry in the header. GGUF's shape is reversed here, into NumPy's order."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class Header(NamedTuple):
    file: str
    label: str
    size: int
    metadata: dict[str, Any]
    listed: list[TensorInfo]
    end: int
    """The byte at which the header ends."""

    def tensors(self) -> list[Tensor]:
        """Each tensor's byte range. Refuses unknown types, overlaps and ranges past the end."""
        from gguf import GGMLQuantizationType  # Slow to import, and only GGUF files need it.

        type_names = {int(kind): kind.name for kind in GGMLQuantizationType}
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or not 0 < alignment <= 1 << 20 or alignment.bit_count() > 1:
            raise damaged(self.label, f"general.alignment is {alignment!r:.40}")
        start = end = -(-self.end // alignment) * alignment
        tensors = []
        for name, shape, type_id, offset in sorted(self.listed, key=lambda t: t.offset):
            kind = type_names.get(type_id, "")
            if kind not in _TYPES:
                raise self._unsupported(name, kind, type_id)
            values, nbytes = block_size(kind)
            if shape[-1] % values or not all(0 < n < 1 << 31 for n in shape):
                raise damaged(self.label, f"{name} has the impossible shape {list(shape)}")
            if offset % alignment or start + offset < end or offset >= 1 << 48:
                raise damaged(self.label, f"{name} has the impossible offset {offset:,}")
            nbytes *= math.prod(shape) // values
            tensors.append(Tensor(name, kind, shape, nbytes, self.file, start + offset))
            end = start + offset + nbytes
        if tensors and end > self.size:
            raise cut_short(self.label, self.size, end)
        return tensors

    def _unsupported(self, name: str, kind: str, type_id: int) -> Error:
        kind = f"type {kind}" if kind else "an unknown type"
        return Error(
            f"{name} in {self.label} has {kind} (id {type_id}), which is not supported. "
            f"Choose a file made of {', '.join(sorted(_TYPES))}."
        )


def read_header(folder: Folder, name: str) -> Header:
    label = folder.label(name)
    with folder.open(name) as (file, size):
        parser = _Parser(file, size, label)
        if parser.take(4) != b"GGUF":
            raise Error(f"{label} is not a GGUF file. Give a .gguf file, or a checkpoint's folder.")
        if (version := parser.number("I")) not in (2, 3):
            raise Error(
                f"{label} has GGUF version {version}. Use a little-endian file of version 2 or 3."
            )
        tensors = parser.count("tensors", _MAX_ENTRIES)
        metadata = {}
        for _ in range(parser.count("keys", _MAX_ENTRIES)):
            key = parser.name()
            if key in metadata:
                raise damaged(label, f"it has the key {key} twice")
            metadata[key] = parser.value(key, parser.number("I"))
        listed = [parser.tensor() for _ in range(tensors)]
    return Header(name, label, size, metadata, listed, parser.at)


class _Parser:
    def __init__(self, file: IO[bytes], size: int, label: str) -> None:
        self._file, self._size, self._label = file, size, label
        self._data = bytearray()
        self.at = 0

    def take(self, count: int) -> bytearray:
        end = self.at + count
        if end > len(self._data):
            if end > _MAX_HEADER:
                raise damaged(self._label, f"its header claims {end:,} bytes or more")
            if end <= self._size:
                self._data += self._file.read(end - len(self._data) + _READ_AHEAD)
            if end > len(self._data):
                raise cut_short(self._label, self._size, end)
        start, self.at = self.at, end
        return self._data[start:end]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, width: int = 8) -> int:
        count = int.from_bytes(self.take(width), "little")
        if count > limit:
            raise damaged(self._label, f"it claims {count:,} {what}")
        return count

    def string(self, limit: int = _MAX_HEADER) -> str:
        return self.take(self.count("bytes in a string", limit)).decode(errors="replace")

    def name(self) -> str:
        name = self.string(_MAX_NAME)
        if not name or not name.isprintable():
            raise damaged(self._label, f"the name before byte {self.at:,} is not text")
        return name

    def value(self, key: str, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count(f"items in {key}", _MAX_ITEMS)
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            if kind in _SCALARS:
                layout = struct.Struct(f"<{count}{_SCALARS[kind]}")
                return list(layout.unpack(self.take(layout.size)))
        raise damaged(self._label, f"{key} holds values of the unexpected type {kind}")

    def tensor(self) -> TensorInfo:
        name = self.name()
        shape = [self.number("Q") for _ in range(self.count(f"dimensions in {name}", 4, width=4))]
        return TensorInfo(name, tuple(shape[::-1]) or (1,), self.number("I"), self.number("Q"))
