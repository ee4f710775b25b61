"""Attention with one softmax over the sliding window, the compressed KV rows and a learnt sink.

    q        [batch, tokens, heads * width]  the output of `wq_b`, before its RMSNorm and RoPE
    cos_sin  [batch, tokens, 64]             the RoPE table at each token
    sinks    [heads]                         float32: a logit that takes weight but has no value
    view     the KV rows, still quantised; see `KVView`
    cursor   each sequence's offset and length; see `cursor`
    ->       the same shape and type as q

All heads share one row for each position, which is both key and value. The values therefore carry
RoPE too, and the output is rotated back by the query's position. Scores and sums are float32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import SIMD
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from .cursor import RING_SLACK, look_back, positions, take_rows
from .examples import ragged_cursor, random_cos_sin
from .joined import ALONE, Joined
from .rope import rms, rotate
from .small_inputs import in_device_space

_ROWS_PER_PASS = 32
_MAX_PARTS = 32
_REFERENCE_TOKENS = 128


class KVView(NamedTuple):
    """The KV rows that a chunk of queries can attend to."""

    ring: mx.array
    """`[batch, slots, stored]`: the sliding window's ring buffer before the chunk."""
    new_kv: mx.array
    """`[batch, tokens, stored]`: the chunk's own window rows."""
    compressed: mx.array | None = None
    """`[batch, capacity, stored]`: one row for each group of `ratio` tokens."""
    extent: int = 0
    """No query sees more compressed rows than this."""
    indices: mx.array | None = None
    """`[batch, tokens, k]` top-k indices into `compressed`, padded with -1. None for all."""


@dataclass(frozen=True)
class Attend(Op):
    rows: RowFormat
    heads: int
    window: int
    ratio: int
    """Tokens for each compressed row; 0 in a layer that has only the window."""
    picked: int
    """The indexer's top-k; 0 in a layer without one."""
    eps: float | None
    """Of the RMSNorm on each head's query; None for no norm."""
    split: bool
    """Whether each token's rows are split over threadgroups, whose results are then merged."""
    pooled: RowFormat | None = None
    """The format of the compressed rows, if it is not that of the window."""
    ringless: bool = False
    """Whether the ring is ignored, so that the window stops at the start of the chunk."""

    def weights(
        self,
        q: mx.array,
        cos_sin: mx.array,
        sinks: mx.array,
        view: KVView,
        cursor: mx.array,
        at: slice,
    ) -> tuple[list[mx.array], list[mx.array]]:
        """The attention weights of the tokens `at`, and the rows that they weigh.

        Weights are `[batch, tokens, heads, n]` for the window, the compressed rows if there are
        any, and last the sink. Rows are `[batch, 1 or tokens, n, width]`.
        """
        batch, q = q.shape[0], q.reshape(*q.shape[:2], self.heads, -1)
        query = q[:, at].astype(mx.float32) if self.eps is None else rms(q[:, at], None, self.eps)
        query = rotate(query, cos_sin[:, at, None]) * self.rows.width**-0.5
        now = positions(cursor, batch, at.start, at.stop)[..., None]
        then = positions(cursor, batch, at.start - self.window + 1, at.stop)
        stored = [look_back(view.ring, view.new_kv, cursor, then)[:, None]]
        then, first = then[:, None], cursor[:batch, :1, None] if self.ringless else 0
        masks = [(then >= first) & (then <= now) & (then > now - self.window)]
        if view.compressed is not None and view.indices is not None:
            stored.append(take_rows(view.compressed, mx.maximum(view.indices[:, at], 0)))
            masks.append(view.indices[:, at] >= 0)
        elif view.compressed is not None and view.extent:
            stored.append(view.compressed[:, None, : view.extent])
            masks.append(mx.arange(view.extent) < (now + 1) // self.ratio)
        formats = (self.rows, self.pooled or self.rows)
        rows = [format.unpack(part) for format, part in zip(formats, stored, strict=False)]
        scores = [
            mx.where(mask[:, :, None], _times(query, part.swapaxes(2, 3)), -mx.inf)
            for part, mask in zip(rows, masks, strict=True)
        ]
        scores.append(mx.broadcast_to(sinks[:, None], (*query.shape[:3], 1)))
        edges = [sum(part.shape[-1] for part in scores[:n]) for n in range(1, len(scores))]
        weights = mx.softmax(mx.concatenate(scores, axis=-1), axis=-1)
        return list(mx.split(weights, edges, axis=-1)), rows

    def reference(
        self, q: mx.array, cos_sin: mx.array, sinks: mx.array, view: KVView, cursor: mx.array
    ) -> mx.array:
        blocks = []
        for start in range(0, q.shape[1], _REFERENCE_TOKENS):
            at = slice(start, min(start + _REFERENCE_TOKENS, q.shape[1]))
            weights, rows = self.weights(q, cos_sin, sinks, view, cursor, at)
            first, *rest = map(_times, weights, rows)
            blocks.append(rotate(sum(rest, first), cos_sin[:, at, None], inverse=True))
        return mx.concatenate(blocks, axis=1).astype(q.dtype).reshape(q.shape)

    def kernel(
        self,
        target: Target,
        q: mx.array,
        cos_sin: mx.array,
        sinks: mx.array,
        view: KVView,
        cursor: mx.array,
    ) -> mx.array:
        (batch, tokens, _), width = q.shape, self.rows.width
        if spare := -self.heads % 8:
            q, sinks = mx.pad(q, [(0, 0), (0, 0), (0, spare * width)]), mx.pad(sinks, (0, spare))
        heads = sinks.size
        rows = self.window + (self.picked or view.extent)
        block = max(1, target.tuning.attention_products // (batch * heads * rows))
        blocks = []
        for start in range(0, tokens, block):
            at = slice(start, start + block)
            indices = None if view.indices is None else view.indices[:, at]
            upto = view._replace(new_kv=view.new_kv[:, : at.stop], indices=indices)
            (out,) = self.launch(target, q[:, at], cos_sin[:, at], sinks, upto, cursor)
            blocks.append(self.merge(target, out, cos_sin[:, at], sinks) if self.split else out)
        out = blocks[0] if len(blocks) == 1 else mx.concatenate(blocks, axis=1)
        return out[:, :, : self.heads * width] if spare else out

    def launch(
        self,
        target: Target,
        q: mx.array,
        cos_sin: mx.array,
        sinks: mx.array,
        view: KVView,
        cursor: mx.array,
        window: Joined = ALONE,
    ) -> list[mx.array]:
        """Attend for the last `q.shape[1]` tokens of `view.new_kv`; if `split`, only in parts.

        A `window` takes the place of `view.new_kv`, and its rings follow the result.
        """
        (batch, tokens, _), heads, width = q.shape, sinks.size, self.rows.width
        block = self._heads_per_threadgroup(target, heads, q.dtype)
        passes = sum(-(-n // _ROWS_PER_PASS) for n in (self.window, self.picked or view.extent))
        wanted = -(-target.tuning.cores // (batch * tokens * heads // block))
        most = -(-passes // target.tuning.split_attention_passes)
        parts = min(most, wanted, _MAX_PARTS) if self.split else 1
        inputs = {
            "q": q,
            "cos_sin": cos_sin,
            "sinks": sinks,
            "ring": view.ring,
            **(window.inputs or {"new_kv": view.new_kv}),
        }
        # A layer without compressed rows binds the ring in their place and never reads it.
        inputs["compressed"] = view.ring if view.compressed is None else view.compressed
        inputs["cursor"] = cursor
        if view.indices is not None:
            inputs["indices"] = in_device_space(view.indices)
        # A part is `width` weighted sums, then its largest score and its sum of weights, padded.
        partial = ((batch, tokens, heads, parts, width + 8), mx.float32)
        return target.launch(
            "attend",
            inputs,
            {"out": partial if self.split else (q.shape, q.dtype), **window.outputs},
            groups=(tokens * (heads // block), parts, 2 if window.inputs else batch),
            simds=width // 64,
            template={
                "T": q.dtype,
                "HEADS": heads,
                "BLOCK": block,
                "WINDOW": self.window,
                "SLOTS": view.ring.shape[1],
                "RATIO": self.ratio,
                "PICKED": self.picked,
                "SPLIT": self.split,
                "NORMED": self.eps is not None,
                "MIXED": self.pooled not in (None, self.rows),
                "RINGLESS": self.ringless,
                "TRANSPOSES": target.tuning.attention_transposes,
                # Packed rows of float32 would take too many registers.
                "PREFETCH": target.tuning.attention_prefetch and q.dtype.size == 2,
            },
            defines={
                "ROWS": self.rows.kernel_type,
                "POOLED": (self.pooled or self.rows).kernel_type,
                "NORM_EPS": self.eps or 0.0,
                "PICK(i)": "indices[i]" if self.picked else "0",
                **window.defines,
            },
        )

    def merge(
        self, target: Target, parts: mx.array, cos_sin: mx.array, sinks: mx.array
    ) -> mx.array:
        (batch, tokens, heads, *_), width, dtype = parts.shape, self.rows.width, self.rows.dtype
        return target.launch(
            "attend_merge",
            {"parts": parts, "cos_sin": cos_sin, "sinks": sinks},
            {"out": ((batch, tokens, heads * width), dtype)},
            groups=(batch * tokens * heads, 1, 1),
            simds=-(-width // (8 * SIMD)),
            template={"T": dtype, "HEADS": heads, "WIDTH": width},
        )[0]

    def _heads_per_threadgroup(self, target: Target, heads: int, dtype: mx.Dtype) -> int:
        tuning = target.tuning
        wanted = tuning.split_attention_heads if self.split else tuning.attention_heads
        # The kernel's threadgroup arrays: partial scores, RoPE channels, softmax weights and state.
        per_head = self.rows.width // 64 * 36 * 4 + (64 + 32) * dtype.size + 16
        fitting = (target.threadgroup_bytes - 4 * SIMD) // per_head
        most = min(wanted, fitting, 64 // dtype.size)
        return next(n for n in (32, 16, 8) if n <= most and heads % n == 0)

    def unsupported(self) -> str | None:
        return None if self.rows.width <= 512 else "head_dim is over 512"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, (batch, tokens, context, _) = Draw(), size
        cursor = ragged_cursor(size)
        view = KVView(
            draw.rows(self.rows, batch, self.window + RING_SLACK),
            draw.rows(self.rows, batch, tokens),
        )
        if self.ratio:
            extent = max((context + tokens) // self.ratio, self.picked)
            compressed = draw.rows(self.pooled or self.rows, batch, extent + 2)
            view = view._replace(compressed=compressed, extent=extent)
        if self.picked:
            indices = draw.integers(0, view.extent, batch, tokens, self.picked)
            count = self.picked - (mx.arange(tokens)[:, None] % 4) * (self.picked // 3 + 1)
            count = mx.minimum(
                count, (positions(cursor, batch, 0, tokens)[..., None] + 1) // self.ratio
            )
            view = view._replace(indices=mx.where(mx.arange(self.picked) < count, indices, -1))
        shape = (batch, tokens, self.heads * self.rows.width)
        q = draw.normal(*shape, dtype=self.rows.dtype, std=1 if self.eps is None else 3)
        return q, random_cos_sin(draw, batch, tokens), 3 + draw.normal(self.heads), view, cursor


def _times(left: mx.array, right: mx.array) -> mx.array:
    """`left @ right`, as one large product when all tokens share `right`."""
    if right.shape[1] > 1:
        return left @ right
    return mx.unflatten(left.flatten(1, 2) @ right[:, 0], 1, left.shape[1:3])
