"""The shapes and formats of what one layer caches."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx

from ..config import Config, LayerPlan
from ..formats.rows import (
    BareFp4Keys,
    Fp4Keys,
    Fp4Rows,
    Fp8Rows,
    PlainRows,
    RowFormat,
    StraightThrough,
    WholeFp8Rows,
)
from ..ops.attend import Attend
from ..ops.compress import Compress, Pooling
from ..ops.cursor import RING_SLACK
from ..ops.pool import Pool

GROWTH = 4096
"""Buffers grow by this many tokens at a time, all of them together."""


class Ring(NamedTuple):
    slots: int
    shape: tuple[int, ...]
    """Of one entry."""
    dtype: mx.Dtype
    group: int
    behind: int
    """How many entries before its own group a token reads."""

    @property
    def nbytes(self) -> int:
        """Of one entry."""
        return math.prod(self.shape) * self.dtype.size

    def needed(self, position: int) -> int:
        """How many earlier entries the token at `position` reads."""
        return self.behind + position % self.group


@dataclass(frozen=True)
class Layout:
    window: int
    ratio: int
    rows: RowFormat
    """Of the window."""
    keys: RowFormat | None
    """Of the index keys, in a layer that has an indexer."""
    eps: float

    @classmethod
    def of(cls, config: Config, plan: LayerPlan, dtype: mx.Dtype, round_trips: bool) -> Layout:
        rows = (Fp8Rows if round_trips else PlainRows)(config.head_dim, dtype)
        keys = (Fp4Keys if round_trips else PlainRows)(config.index_head_dim, dtype)
        return cls(
            config.sliding_window,
            plan.ratio,
            rows,
            keys if plan.indexed else None,
            config.rms_norm_eps,
        )

    def differentiable(self) -> Layout:
        """The same values, stored unpacked so that gradients pass through."""
        formats = {f.name: getattr(self, f.name) for f in fields(self)}
        unpacked: dict[str, Any] = {
            name: StraightThrough(rows.width, rows.dtype, rows)
            for name, rows in formats.items()
            if isinstance(rows, RowFormat)
        }
        return replace(self, **unpacked)

    @property
    def slots(self) -> int:
        return self.window + RING_SLACK

    @cached_property
    def buffers(self) -> dict[str, RowFormat]:
        """What grows with the sequence, by name."""
        formats = {"rows": self.rows if self.ratio else None, "keys": self.keys}
        return {name: rows for name, rows in formats.items() if rows is not None}

    @cached_property
    def compressors(self) -> dict[str, Pooling]:
        """The ops that keep open groups, by the name of the buffer that each feeds."""
        overlap = self.keys is not None
        return {
            n: Compress(rows, self.ratio, overlap, self.eps) for n, rows in self.buffers.items()
        }

    @property
    def lag(self) -> int:
        """How many tokens before a snapshot this layer adds to a replay."""
        return 0

    def in_snapshot(self, ring: str) -> int:
        """How many of that ring's entries a snapshot holds."""
        return 0 if self.lag else self.rings[ring].needed(0)

    def attention(self, heads: int, picked: int, split: bool) -> Attend:
        return Attend(self.rows, heads, self.window, self.ratio, picked, self.eps, split)

    @cached_property
    def rings(self) -> dict[str, Ring]:
        length, dtype = self.rows.stored
        rings = {"window": Ring(self.slots, (length,), dtype, 1, self.window - 1)}
        for name, op in self.compressors.items():
            slots, shape = op.ring_shape[0], op.ring_shape[1:]
            rings[f"open_{name}"] = Ring(slots, shape, mx.float32, op.ratio, op.span - op.ratio)
        return rings

    @property
    def bytes_per_token(self) -> float:
        return sum(rows.nbytes / self.ratio for rows in self.buffers.values())

    def empty(self, batch: int) -> dict[str, mx.array]:
        """The arrays of a cache that has read nothing."""
        buffers = {name: rows.zeros(batch, 0) for name, rows in self.buffers.items()}
        return buffers | {
            name: mx.zeros((batch, ring.slots, *ring.shape), ring.dtype)
            for name, ring in self.rings.items()
        }


@dataclass(frozen=True)
class SharedLayout(Layout):
    """Of a layer in a model whose layers share compressed rows. Most store only their window."""

    pooled: RowFormat
    """Of the compressed rows."""
    decoder: bool
    """Whether prefill may skip this layer, so that snapshots leave its window out."""

    @classmethod
    def of(cls, config: Config, plan: LayerPlan, dtype: mx.Dtype, round_trips: bool) -> Layout:
        window, pooled, keys = (
            (WholeFp8Rows, Fp4Rows, BareFp4Keys) if round_trips else [PlainRows] * 3
        )
        return cls(
            config.sliding_window,
            plan.ratio,
            window(config.head_dim, dtype),
            keys(config.index_head_dim, dtype) if plan.compresses else None,
            config.rms_norm_eps,
            pooled(config.head_dim, dtype),
            plan.decoder,
        )

    def key_format(self, width: int) -> RowFormat:
        """Of the index keys that this layer scores, whether or not it stores them itself."""
        stored = self.pooled.packed if isinstance(self.pooled, StraightThrough) else self.pooled
        keys = (PlainRows if isinstance(stored, PlainRows) else BareFp4Keys)(width, stored.dtype)
        return keys if stored is self.pooled else StraightThrough(width, stored.dtype, keys)

    @cached_property
    def buffers(self) -> dict[str, RowFormat]:
        return {"rows": self.pooled, "keys": self.keys} if self.keys else {}

    @cached_property
    def compressors(self) -> dict[str, Pooling]:
        pools = self.keys is not None and self.ratio > 1
        return {"rows": Pool(self.pooled, self.ratio, False, self.eps)} if pools else {}

    @property
    def lag(self) -> int:
        return self.window - 1 if self.decoder else 0

    def attention(self, heads: int, picked: int, split: bool) -> Attend:
        pooled = self.pooled if self.ratio else None
        return Attend(self.rows, heads, self.window, self.ratio, picked, None, split, pooled)
