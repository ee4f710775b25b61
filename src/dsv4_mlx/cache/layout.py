"""The shapes and formats of what one layer caches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from ..config import Config, LayerPlan
from ..ops.compress import Compress
from ..ops.cursor import RING_SLACK
from ..ops.rows import Fp4Keys, Fp8Rows, PlainRows, RowFormat, StraightThrough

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
    """Of the window and of the compressed rows."""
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

        def unpacked(rows: RowFormat) -> RowFormat:
            return StraightThrough(rows.width, rows.dtype, rows)

        return replace(self, rows=unpacked(self.rows), keys=self.keys and unpacked(self.keys))

    @property
    def slots(self) -> int:
        return self.window + RING_SLACK

    @cached_property
    def compressors(self) -> dict[str, Compress]:
        """The op that fills each growing buffer, by the buffer's name."""
        formats = {"rows": self.rows if self.ratio else None, "keys": self.keys}
        overlap = self.keys is not None
        return {
            name: Compress(rows, self.ratio, overlap, self.eps)
            for name, rows in formats.items()
            if rows is not None
        }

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
        return sum(op.rows.nbytes / op.ratio for op in self.compressors.values())

    def empty(self, batch: int) -> dict[str, mx.array]:
        """The arrays of a cache that has read nothing."""
        buffers = {name: op.rows.zeros(batch, 0) for name, op in self.compressors.items()}
        return buffers | {
            name: mx.zeros((batch, ring.slots, *ring.shape), ring.dtype)
            for name, ring in self.rings.items()
        }
