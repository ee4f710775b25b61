"""One layer's part of the cache. Its methods call the ops, so this is where kernels plug in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx

from ..config import Rope
from ..ops.attend import KVView
from ..ops.index_queries import IndexQueries
from ..ops.index_scores import IndexScores, whole_blocks
from ..ops.pack import PackRows
from ..ops.shortlist import Candidates, Shortlist, rows_at
from ..ops.top_k import TopK
from ..ops.window import WindowRows
from . import rings
from .entry import BaseLayerCache
from .layout import Layout
from .step import Mark, Step

_SCORES_PER_DISPATCH = 1 << 26
"""Bounds the indexer's scratch memory, and the time of one dispatch, at any context."""


class LayerCache(BaseLayerCache):
    """The window, the compressed rows, the index keys and the open groups of one layer."""

    def __init__(self, layout: Layout, arrays: dict[str, mx.array] | None = None) -> None:
        super().__init__(layout, arrays)
        self.marked: dict[tuple[Mark, str], mx.array] = {}
        """During a pass, the live part of each ring at the step's marks."""

    def slide(
        self, step: Step, rope: Rope, kv: mx.array, norm: mx.array, **waiting: Sequence[mx.array]
    ) -> KVView:
        """Put this chunk's rows in the window, and return the window as its queries see it.

        `waiting` stands in for `compress` if no group completes: each buffer's values and gates.
        """
        layout, ring = self.layout, self.arrays["window"]
        opened = {f"open_{name}": inputs for name, inputs in waiting.items()}
        shapes = tuple(layout.compressors[name].ring_shape for name in waiting)
        op = WindowRows(layout.rows, layout.slots, layout.eps, shapes)
        others = [(*inputs, self.arrays[name]) for name, inputs in opened.items()]
        new, *later = step.backend.run(op, kv, norm, step.cos_sin(rope), ring, step.cursor, *others)
        self.arrays.update(zip(["window", *opened], later, strict=True))
        self._mark(step, "window", ring, lambda *at: new[at])
        return KVView(ring, new)

    def compress(
        self,
        step: Step,
        rope: Rope,
        name: str,
        values: mx.array,
        gates: mx.array,
        ape: mx.array,
        norm: mx.array,
    ) -> None:
        """Append to the buffer `name` the rows of the groups that this chunk completes."""
        op, ring = self.layout.compressors[name], f"open_{name}"
        cos_sin = step.group_cos_sin(rope, op.ratio)
        op = replace(op, closes=cos_sin.size > 0)
        kept = self._mark(
            step, ring, self.arrays[ring], lambda *at: mx.stack([values[at], gates[at]], axis=2)
        )
        rows, self.arrays[ring] = step.backend.run(
            op, values, gates, ape, norm, cos_sin, self.arrays[ring], step.cursor
        )
        if kept:
            # Copied out now, or every layer's inputs would stay in memory until the chunk ends.
            rows = mx.depends(rows, kept)
        if op.closes:
            self._write(step, name, rows)

    def pool(self, step: Step, values: mx.array, gates: mx.array) -> mx.array:
        """V4.1: `[batch, groups, width]`, the means of the groups that this chunk completes."""
        op, ring = self.layout.compressors["rows"], self.arrays["open_rows"]
        op = replace(op, closes=step.extents[op.ratio].closing > 0)
        pooled, self.arrays["open_rows"] = step.backend.run(
            op, values, gates, step.groups(op.ratio), ring, step.cursor
        )
        return pooled

    def append(self, step: Step, rope: Rope, name: str, x: mx.array, norm: mx.array) -> None:
        """V4.1: append to the buffer `name` one row for each of those groups."""
        op = PackRows(self.layout.buffers[name], self.layout.eps)
        cos_sin = step.group_cos_sin(rope, self.layout.ratio)
        self._write(step, name, step.backend.run(op, x, norm, cos_sin))

    def select(
        self,
        step: Step,
        rope: Rope,
        q: mx.array,
        weights: mx.array,
        k: int,
        shortlist: Shortlist | None = None,
        within: Candidates | None = None,
    ) -> tuple[mx.array, Candidates | None]:
        """`[batch, tokens, k]`: the compressed rows whose keys score best; -1 for none.

        V4.1 also asks for a `shortlist` of the best blocks, or picks only `within` one. There is
        none while it would hold every row.
        """
        keys, ratio, run = self.layout.keys, self.layout.ratio, step.backend.run
        assert keys is not None
        batch, tokens, heads = weights.shape
        q = run(IndexQueries(keys, heads), q, step.cos_sin(rope))
        visible = within.numbers.shape[2] * within.size if within else step.extents[ratio].visible
        if shortlist and visible <= shortlist.blocks * shortlist.size:
            shortlist = None
        score = IndexScores(keys, heads, ratio, within.size if within else 0)
        count = whole_blocks(visible)
        block = max(1, _SCORES_PER_DISPATCH // (batch * count))
        indices, best = [], []
        for start in range(0, tokens, block):
            cursor = step.cursor + mx.array([start, 0]) if start else step.cursor
            at = slice(start, start + block)
            only = [within.numbers[:, at]] if within else []
            scores = run(score, q[:, at], weights[:, at], self.arrays["keys"], cursor, count, *only)
            places = run(TopK(k), scores)
            indices.append(rows_at(only[0], within.size, places) if within else places)
            if shortlist:
                merits = shortlist.merits(scores, cursor, ratio)
                best.append(run(TopK(shortlist.blocks), merits))
        blocks = Candidates(mx.concatenate(best, axis=1), shortlist.size) if shortlist else None
        return mx.concatenate(indices, axis=1), blocks

    def attend(
        self,
        step: Step,
        rope: Rope,
        q: mx.array,
        sinks: mx.array,
        window: KVView,
        indices: mx.array | None,
    ) -> mx.array:
        """Attention over the window and the compressed rows: those picked, or else all."""
        layout, view = self.layout, window
        if layout.ratio:
            source, extent = step.shared.source or self, step.extents[layout.ratio].visible
            view = KVView(window.ring, window.new_kv, source.arrays["rows"], extent, indices)
        (batch, tokens, _), heads = q.shape, sinks.size
        picked = 0 if indices is None else indices.shape[-1]
        split = batch * tokens < step.backend.tuning.split_attention_below
        op = layout.attention(heads, picked, split)
        op = replace(op, ringless=True) if step.ringless else op
        return step.backend.run(op, q, step.cos_sin(rope), sinks, view, step.cursor)

    def _write(self, step: Step, name: str, rows: mx.array) -> None:
        # A new handle, so that the write cannot reach a copy of this cache. MLX still writes in
        # place when nothing else holds the buffer.
        buffer = self.arrays[name] = mx.array(self.arrays[name])
        buffer[step.batch_rows(), step.groups(self.layout.ratio)] = rows

    def _mark(
        self, step: Step, name: str, ring: mx.array, new: Callable[[slice, slice], mx.array]
    ) -> list[mx.array]:
        """Keep what the ring `name` held at each mark. `new` slices the chunk's entries."""
        count = self.layout.in_snapshot(name)
        if not count:
            return []
        for mark in step.marks:
            row = slice(mark.row, mark.row + 1)
            part = new(row, slice(max(mark.tokens - count, 0), mark.tokens))
            if mark.tokens < count:
                older = rings.cut(ring[row], [mark.position - mark.tokens], count - mark.tokens)
                part = mx.concatenate([older, part], axis=1)
            self.marked[mark, name] = part
        return [self.marked[mark, name] for mark in step.marks]
