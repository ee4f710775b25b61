"""The host's half of Engram: hashes each token's n-grams, and reads their rows from the tables."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, count, islice
from typing import IO, Any

import mlx.core as mx
import numpy as np
import xxhash

from ...config import refusal
from ...config.v41 import EngramConfig
from ...errors import Error
from ...formats.matrix import Microscaled, WeightFormat

_FEW = 16
"""Up to this many tokens, asking the system for each page is quicker than waking threads."""
_SLICE = 512
"""Rows that a thread reads at a time."""
_AHEAD = 4096
"""How many tokens `prefetch` keeps ahead. Much further, its pages would push each other out."""

# The threads only wait for the disk, so their number is the depth of its queue.
_readers = ThreadPoolExecutor(32, "engram")
_fetcher = ThreadPoolExecutor(1, "engram-now")
_scout = ThreadPoolExecutor(1, "engram-ahead")


class Plane:
    """uint8 `[rows, width]` in memory. A row number beyond the last wraps around."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def expect(self, rows: np.ndarray) -> None:
        """These few rows are about to be taken."""

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.array.take(rows % len(self.array), axis=0)


class MappedPlane(Plane):
    """A plane that stays in its file. Its pages belong to the system's cache, not to us."""

    def __init__(self, file: IO[bytes], offset: int, rows: int, width: int) -> None:
        self._start = offset % mmap.ALLOCATIONGRANULARITY
        size, first = self._start + rows * width, offset - self._start
        self._map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=first)
        # Neighbouring rows are unrelated, so the usual read-ahead would be wasted.
        self._map.madvise(mmap.MADV_RANDOM)
        super().__init__(np.ndarray((rows, width), np.uint8, self._map, self._start))
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        try:
            status = os.fstat(self._descriptor)
        except OSError:
            return None  # macOS revokes the descriptors of a disk that is unplugged.
        return status.st_size, status.st_mtime_ns

    def expect(self, rows: np.ndarray) -> None:
        width = self.array.shape[1]
        pages, inside = np.divmod(rows.ravel() * width + self._start, mmap.PAGESIZE)
        advise, soon = self._map.madvise, mmap.MADV_WILLNEED
        for start, size in np.stack([pages * mmap.PAGESIZE, inside + width], axis=1).tolist():
            advise(soon, start, size)

    def take(self, rows: np.ndarray) -> np.ndarray:
        # Touching a mapped page that the file no longer has would kill the process.
        if self._stamp() != self._opened:
            raise Error(
                f"{self._name} has been changed, cut short or unplugged since the model was "
                "loaded, and its Engram tables are read from there. Load the model again."
            )
        if rows.size <= _SLICE:
            return self.array.take(rows, axis=0)
        # NumPy lets go of the interpreter while it copies, so the page faults overlap.
        parts = np.array_split(rows.ravel(), math.ceil(rows.size / _SLICE))
        taken = _readers.map(lambda part: self.array.take(part, axis=0), parts)
        return np.concatenate(list(taken)).reshape(*rows.shape, -1)


Table = Sequence[Plane]
"""Planes whose rows, side by side, are a row's codes, then its scales and any biases."""


@dataclass(frozen=True)
class RowCoding:
    """How a table's rows are quantised."""

    format: WeightFormat
    planes: tuple[tuple[mx.Dtype, int], ...]
    """The type of each of the format's planes, and its bytes in a row."""
    blocks: bool = False
    """Whether a row is GGUF blocks, as one plane of bytes."""

    @classmethod
    def released(cls, config: EngramConfig) -> RowCoding:
        scales = config.row_bytes - config.head_dim
        return cls(Microscaled(8), ((mx.uint32, config.head_dim), (mx.uint8, scales)))

    def decode(self, rows: mx.array, dtype: mx.Dtype) -> mx.array:
        """uint8 `[batch, tokens, lookups, bytes]` -> `[batch, tokens, lookups * head_dim]`."""
        kinds, widths = zip(*self.planes, strict=True)
        parts = mx.split(rows, list(accumulate(widths[:-1])), axis=-1) if widths[1:] else [rows]
        planes = tuple(part.flatten(2).view(kind) for part, kind in zip(parts, kinds, strict=True))
        if self.blocks:
            planes = self.format.from_gguf(planes[0])
        if isinstance(self.format, Microscaled):
            # These values are exact in either type, so this saves a cast.
            return mx.dequantize(planes[0], planes[1], **self.format.quantization, dtype=dtype)
        return self.format.dequantize(planes).astype(dtype)


class NGrams:
    """`classify` lists each token id's class; `tables` has one table for each Engram layer.

    Without `codings`, the tables are in FP8, as DeepSeek released them.
    """

    def __init__(
        self,
        config: EngramConfig,
        classify: Callable[[], Sequence[int]],
        tables: Sequence[Table],
        codings: Sequence[RowCoding] = (),
    ) -> None:
        self.config, self._classify, self.tables = config, classify, tables
        self.codings = codings or [RowCoding.released(config)] * len(tables)
        self.behind = config.max_ngram_size - 1
        """How many earlier tokens a token's rows depend on."""
        self.primes = head_sizes(config)
        self._starts = self.primes.cumsum(axis=1) - self.primes
        bound = (2**63 - 1) // config.compressed_vocab_size // 2
        draws = [np.random.default_rng(10007 * layer) for layer in config.layer_ids]
        self.multipliers = np.array([2 * d.integers(0, bound, self.behind + 1) + 1 for d in draws])
        self._expected = np.empty(0, np.int64)

    def __deepcopy__(self, memo: dict[int, Any]) -> NGrams:
        return self

    @cached_property
    def classes(self) -> np.ndarray:
        return np.array(self._classify(), np.int64)

    @cached_property
    def digest(self) -> str:
        """Of the classes and of a sample of each table, since reading it all takes minutes."""
        digest = xxhash.xxh3_128(self.classes.tobytes())
        for plane in (plane for table in self.tables for plane in table):
            digest.update(plane.take(np.linspace(0, len(plane.array) - 1, _SLICE, dtype=int)).data)
        return digest.hexdigest()

    def rows(self, tokens: np.ndarray) -> np.ndarray:
        """Ids `[batch, behind + count]` -> row numbers `[batch, count, layers, lookups]`.

        An id of -1 lies before the sequence or in an image. No n-gram reaches past one.
        """
        back = np.arange(self.behind, tokens.shape[1])[:, None] - np.arange(self.behind + 1)
        grams = tokens[:, back]
        cut = np.logical_or.accumulate(grams < 0, axis=-1)
        classes = self.classes.take(np.where(cut, self.config.pad_token_id, grams), mode="clip")
        hashes = np.bitwise_xor.accumulate(classes[:, :, None] * self.multipliers, axis=-1)
        return hashes[..., 1:].repeat(self.config.n_heads, axis=-1) % self.primes + self._starts

    def lookup(self, tokens: np.ndarray) -> list[Callable[[], np.ndarray]]:
        """For each Engram layer, a call that gives those rows: `[batch, count, lookups, bytes]`.

        Many rows are read in the background, while the GPU runs the layers below.
        """
        rows = self.rows(tokens)
        reads = [partial(_read, table, rows[:, :, n]) for n, table in enumerate(self.tables)]
        if math.prod(rows.shape[:2]) <= _FEW:
            for layer, table in enumerate(self.tables):
                for plane in table:
                    plane.expect(rows[:, :, layer])
            return list(reads)
        started = [_fetcher.submit(read) for read in reads]
        if rows.shape[1] > _FEW:
            self._read_ahead(rows.shape[1])
        return [future.result for future in started]

    def prefetch(self, tokens: Sequence[int] | np.ndarray) -> None:
        """Start reading the rows of a prompt. Each lookup then sets off as many more as it used."""
        self._expected = np.concatenate([np.full(self.behind, -1), np.ravel(tokens)]).astype(int)
        self._read_ahead(_AHEAD)

    def _read_ahead(self, count: int) -> None:
        tokens, self._expected = self._expected[: self.behind + count], self._expected[count:]
        if len(tokens) > self.behind + _FEW:
            _scout.submit(self._touch, self.rows(tokens[None])[0])

    def _touch(self, wanted: np.ndarray) -> None:
        # In pieces, so that a lookup does not queue behind all of them.
        for rows in np.array_split(wanted, math.ceil(len(wanted) / _SLICE)):
            for layer, table in enumerate(self.tables):
                for plane in table:
                    plane.take(rows[:, layer])


def _read(table: Table, rows: np.ndarray) -> np.ndarray:
    parts = [plane.take(rows) for plane in table]
    return np.concatenate(parts, axis=-1) if parts[1:] else parts[0]


def head_sizes(config: EngramConfig) -> np.ndarray:
    """`[layers, lookups]`: the rows of each head, which are consecutive primes."""
    layers = len(config.layer_ids)
    primes = np.array(list(islice(_primes(config.vocab_size), layers * config.lookups)))
    sums = tuple(primes.reshape(layers, -1).sum(axis=1).tolist())
    if any(needed > rows for needed, rows in zip(sums, config.num_embeddings, strict=True)):
        rule = f"engram_vocab_size, engram_n_heads and engram_max_ngram_size imply {sums}"
        raise refusal("engram_num_embeddings", config.num_embeddings, rule)
    return primes.reshape(layers, -1)


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
