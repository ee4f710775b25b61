"""V4's compressor: one cache row from each group of `ratio` tokens.

A softmax over the gates pools the group's values, channel by channel. RMSNorm, RoPE and
quantisation follow. A ring buffer keeps the latest inputs, since a group may span several calls.

    values, gates  [batch, tokens, channels]     float32; channels = 2 * width if groups overlap
    ape            [ratio, channels]             a bias on the gates, by position in the group
    norm           [width]                       the RMSNorm weight
    cos_sin        [batch, groups, 64]           the RoPE table at each group's first position
    ring           [batch, slots, 2, channels]   the values and gates before this chunk
    ->             rows [batch, groups, stored], and the ring after this chunk

Group 0 is the one that holds a sequence's offset. A group that the chunk does not complete gives a
finite but meaningless row, which the causal mask hides and a later call replaces.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import SIMD
from ..formats.draw import Draw
from ..formats.rows import Fp4Keys, RowFormat
from .cursor import RING_SLACK, advance, look_back
from .examples import ragged_cursor, random_cos_sin
from .rope import rms, rotate

_SIMDS, _MOST_SIMDS = 4, 8


@dataclass(frozen=True)
class Pooling(Op):
    """What the compressors of V4 and V4.1 share: the ring of inputs, and softmax pooling."""

    rows: RowFormat
    ratio: int
    overlap: bool
    """Whether a row also pools the group before its own, through a second set of channels."""
    eps: float
    closes: bool = True
    """Whether the chunk completes any group."""

    @property
    def span(self) -> int:
        """How many tokens one row pools."""
        return self.ratio * (2 if self.overlap else 1)

    @property
    def ring_shape(self) -> tuple[int, int, int]:
        return self.span + RING_SLACK, 2, self.rows.width * (2 if self.overlap else 1)

    def pooling(
        self, new: mx.array, ape: mx.array, ring: mx.array, cursor: mx.array, groups: int
    ) -> tuple[mx.array, mx.array]:
        """The weights and the values that they pool, both `[batch, groups, span, width]`."""
        batch, ratio, width = new.shape[0], self.ratio, self.rows.width
        ends = (cursor[:batch, :1] // ratio + mx.arange(1, groups + 1)) * ratio
        at = ends[..., None] + mx.arange(-self.span, 0)
        entries = mx.unflatten(look_back(ring, new, cursor, at.flatten(1)), 1, at.shape[1:])
        if self.overlap:
            entries = mx.concatenate(
                [entries[:, :, :ratio, :, :width], entries[:, :, ratio:, :, width:]], axis=2
            )
            ape = mx.concatenate([ape[:, :width], ape[:, width:]])
        gates = mx.where(at[..., None] >= 0, entries[:, :, :, 1] + ape, -mx.inf)
        return mx.softmax(gates, axis=2), entries[:, :, :, 0]

    def wait(self, target: Target, inputs: dict[str, mx.array]) -> mx.array:
        """The ring with this chunk's inputs saved, in a step that completes no group."""
        batch, slots, _, channels = shape = inputs["ring"].shape
        return target.launch(
            "compress_wait",
            inputs,
            {"next_ring": (shape, mx.float32)},
            groups=(-(-slots // _SIMDS), batch, 1),
            simds=_SIMDS,
            template={"CHANNELS": channels, "SLOTS": slots},
        )[0]

    def example_inputs(self, size: Size) -> tuple[mx.array, mx.array, mx.array, mx.array, int]:
        """Values, gates, a ring, a cursor and a number of groups."""
        draw, shape = Draw(1), (size.batch, size.tokens, self.ring_shape[2])
        groups = max((size.context % self.ratio + size.tokens) // self.ratio, 1) * self.closes
        ring = draw.normal(size.batch, *self.ring_shape)
        return draw.normal(*shape), draw.normal(*shape), ring, ragged_cursor(size), groups


@dataclass(frozen=True)
class Compress(Pooling):
    def reference(
        self,
        values: mx.array,
        gates: mx.array,
        ape: mx.array,
        norm: mx.array,
        cos_sin: mx.array,
        ring: mx.array,
        cursor: mx.array,
    ) -> tuple[mx.array, mx.array]:
        batch, groups, _ = cos_sin.shape
        new = mx.stack([values, gates], axis=2)
        rows = self.rows.zeros(batch, 0)
        if groups:
            weights, pooled = self.pooling(new, ape, ring, cursor, groups)
            rotated = rotate(rms((weights * pooled).sum(axis=2), norm, self.eps), cos_sin)
            rows = self.rows.pack(self.rows.basis(rotated))
        return rows, advance(ring, new, cursor)

    def kernel(
        self,
        target: Target,
        values: mx.array,
        gates: mx.array,
        ape: mx.array,
        norm: mx.array,
        cos_sin: mx.array,
        ring: mx.array,
        cursor: mx.array,
    ) -> tuple[mx.array, mx.array]:
        batch, groups, _ = cos_sin.shape
        length, dtype = self.rows.stored
        slots = ring.shape[1]
        inputs = {"values": values, "gates": gates, "ring": ring, "cursor": cursor}
        if not self.closes:
            return self.rows.zeros(batch, 0), self.wait(target, inputs)
        simds = min(-(-self.rows.width // SIMD), _MOST_SIMDS)
        rows, ring = target.launch(
            "compress",
            inputs | {"ape": ape, "norm": norm, "cos_sin": cos_sin},
            {"rows": ((batch, groups, length), dtype), "next_ring": (ring.shape, ring.dtype)},
            groups=(groups + -(-slots // simds), batch, 1),
            simds=simds,
            template={"T": self.rows.dtype, "RATIO": self.ratio, "SPAN": self.span, "SLOTS": slots},
            defines={"ROWS": self.rows.kernel_type, "NORM_EPS": self.eps},
        )
        return rows, ring

    def unsupported(self) -> str | None:
        wrong = isinstance(self.rows, Fp4Keys) and self.rows.width != 128
        return "index_head_dim must be 128" if wrong else None

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, (values, gates, ring, cursor, groups) = Draw(), self.example_inputs(size)
        ape, norm = draw.normal(self.ratio, values.shape[2]), draw.gains(self.rows.width)
        cos_sin = random_cos_sin(draw, size.batch, max(groups, 1))[:, :groups]
        return values, gates, ape, norm, cos_sin, ring, cursor

    def observe(self, result: Any) -> list[mx.array]:
        return [self.rows.unpack(result[0]), result[1]] if self.closes else [result[1]]

    @property
    def tolerance(self) -> float:
        return self.rows.tolerance
