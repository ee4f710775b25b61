"""The sliding window's KV rows: RMSNorm, RoPE, quantisation, and the update of the ring buffer.

    kv       [batch, tokens, width]   the output of `wkv`
    norm     [width]                  float32: the RMSNorm weight
    cos_sin  [batch, tokens, 64]      the RoPE table at each token
    ring     [batch, slots, stored]   the rows before this chunk
    others   the values, gates and ring of each compressor that completes no group; see `Compress`
    ->       this chunk's rows [batch, tokens, stored], the ring after it, and the others' rings

A compressor that completes no group only has to save its inputs for later. Doing that here spares
it a launch in most decode steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from .cursor import advance
from .examples import ragged_cursor, random_cos_sin
from .joined import Joined
from .rope import rms, rotate

_SIMDS = 4

Waiting = tuple[mx.array, mx.array, mx.array]


@dataclass(frozen=True)
class WindowRows(Op):
    rows: RowFormat
    slots: int
    eps: float
    waiting: tuple[tuple[int, int, int], ...] = ()
    """The `ring_shape` of each of the others."""

    def reference(
        self,
        kv: mx.array,
        norm: mx.array,
        cos_sin: mx.array,
        ring: mx.array,
        cursor: mx.array,
        *others: Waiting,
    ) -> list[mx.array]:
        new_kv = self.rows.pack(rotate(rms(kv, norm, self.eps), cos_sin))
        kept = [advance(held, mx.stack(inputs, axis=2), cursor) for *inputs, held in others]
        return [new_kv, advance(ring, new_kv, cursor), *kept]

    def kernel(
        self,
        target: Target,
        kv: mx.array,
        norm: mx.array,
        cos_sin: mx.array,
        ring: mx.array,
        cursor: mx.array,
        *others: Waiting,
    ) -> list[mx.array]:
        (batch, tokens, _), rings = kv.shape, self.joined(kv, norm, ring, *others)
        return target.launch(
            "window",
            {**rings.inputs, "cos_sin": cos_sin, "cursor": cursor},
            {"new_kv": ((batch, tokens, ring.shape[2]), ring.dtype), **rings.outputs},
            groups=(-(-(tokens + self.all_slots) // _SIMDS), batch, 1),
            simds=_SIMDS,
            template={"T": self.rows.dtype, "SLOTS": self.slots},
            defines={"ROWS": self.rows.kernel_type, **rings.defines},
        )

    @property
    def all_slots(self) -> int:
        return self.slots + sum(shape[0] for shape in self.waiting)

    def joined(self, kv: mx.array, norm: mx.array, ring: mx.array, *others: Waiting) -> Joined:
        """What a kernel needs in order to fill the rings, which are its outputs."""
        inputs, entries = {"kv": kv, "norm": norm, "ring": ring}, []
        outputs = {"next_ring": (ring.shape, ring.dtype)}
        for n, (values, gates, held) in enumerate(others):
            inputs |= {f"values{n}": values, f"gates{n}": gates, f"held{n}": held}
            outputs[f"next{n}"] = (held.shape, held.dtype)
            slots, _, channels = self.waiting[n]
            entries.append(f"X({channels}, {slots}, values{n}, gates{n}, held{n}, next{n})")
        defines: dict[str, str | float] = {"KV_EPS": self.eps, "WAITING(X)": " ".join(entries)}
        return Joined(inputs, outputs, defines=defines)

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, width, (batch, tokens, _, _) = Draw(), self.rows.width, size
        return (
            draw.normal(batch, tokens, width, dtype=self.rows.dtype),
            draw.gains(width),
            random_cos_sin(draw, batch, tokens),
            draw.rows(self.rows, batch, self.slots),
            ragged_cursor(size),
            *(
                (*draw.normal(2, batch, tokens, shape[2]), draw.normal(batch, *shape))
                for shape in self.waiting
            ),
        )

    def observe(self, result: Any) -> list[mx.array]:
        return [*map(self.rows.unpack, result[:2]), *result[2:]]
