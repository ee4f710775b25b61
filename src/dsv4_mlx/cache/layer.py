"""One layer's part of the cache. Its methods call the ops, so this is where kernels plug in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import mlx.core as mx

from ..config import Rope
from ..ops.attend import KVView
from ..ops.index_queries import IndexQueries
from ..ops.index_scores import IndexScores, whole_blocks
from ..ops.top_k import TopK
from ..ops.window import WindowRows
from . import rings, views
from .entry import BaseLayerCache
from .layout import Layout
from .step import Mark, Step

_SCORES_PER_DISPATCH = 1 << 26
"""Bounds the indexer's scratch memory, and the time of one dispatch, at any context."""


class LayerCache(BaseLayerCache):
    """The sliding window, the compressed rows, the index keys and the open groups of one layer.

    mlx-lm saves this class by its bare name, so the name cannot change.
    """

    def __init__(self, layout: Layout, arrays: dict[str, mx.array] | None = None) -> None:
        super().__init__(layout, arrays)
        self.marked: dict[tuple[Mark, str], mx.array] = {}
        """During a pass, what each ring held at each of the step's marks, for the snapshots."""

    def slide(
        self, step: Step, rope: Rope, kv: mx.array, norm: mx.array, **waiting: Sequence[mx.array]
    ) -> KVView:
        """Put this chunk's KV rows in the window, and return the window as its queries see it.

        In a step that completes no group, `waiting` holds each compressor's values and gates, by
        the name of its buffer. The same launch stores them, and `compress` need not be called.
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
        """Append to the buffer `name` one row for each group that this chunk completes."""
        op, ring = self.layout.compressors[name], self.arrays[f"open_{name}"]
        cos_sin = step.group_cos_sin(rope, op.ratio)
        op = replace(op, closes=cos_sin.size > 0)
        views.show_pooling(step, name, op, values, gates, ape, ring)
        kept = self._mark(
            step, f"open_{name}", ring, lambda *at: mx.stack([values[at], gates[at]], axis=2)
        )
        rows, self.arrays[f"open_{name}"] = step.backend.run(
            op, values, gates, ape, norm, cos_sin, ring, step.cursor
        )
        if kept:
            # Copied out now, or every layer's inputs would stay in memory until the chunk ends.
            rows = mx.depends(rows, kept)
        if name == "rows":
            rows = views.hook_rows(step, op.rows, rows)
        if op.closes:
            self.append(step, name, rows)

    def select(self, step: Step, rope: Rope, q: mx.array, weights: mx.array, k: int) -> mx.array:
        """`[batch, tokens, k]`: the top-k indices of the compressed rows; -1 for none."""
        keys, ratio, run = self.layout.keys, self.layout.ratio, step.backend.run
        assert keys is not None
        heads, visible = weights.shape[2], step.extents[ratio].visible
        q = run(IndexQueries(keys, heads), q, step.cos_sin(rope))
        score, count, indices = IndexScores(keys, heads, ratio), whole_blocks(visible), []
        stored = self.buffer(step, "keys")
        for at, cursor in query_slices(step, count):
            scores = run(score, q[:, at], weights[:, at], stored, cursor, count)
            if step.hooked("attn.index_scores"):
                edited = step.hook("attn.index_scores", scores[..., :visible])
                if step.edited("attn.index_scores"):
                    scores = mx.concatenate([edited, scores[..., visible:]], axis=-1)
            indices.append(run(TopK(k), scores))
        return mx.concatenate(indices, axis=1)

    def attend(
        self,
        step: Step,
        rope: Rope,
        q: mx.array,
        sinks: mx.array,
        window: KVView,
        rows: mx.array | None,
        indices: mx.array | None,
    ) -> mx.array:
        """Attention over the window and the compressed `rows`: those at `indices`, or else all."""
        layout, view, edited = self.layout, window, step.edited("attn.selected")
        if edited and indices is not None:
            indices = views.without_repeats(indices)
        if layout.ratio:
            extent = step.extents[layout.ratio].visible
            view = KVView(window.ring, window.new_kv, rows, extent, indices)
        (batch, tokens, _), heads = q.shape, sinks.size
        split = batch * tokens < step.backend.tuning.split_attention_below
        op = layout.attention(heads, 0 if indices is None else indices.shape[-1], split)
        op = replace(op, ringless=True) if step.ringless else op
        views.show_attention(step, op, q, step.cos_sin(rope), sinks, view)
        if edited and indices is not None:
            view = view._replace(indices=views.ascending(indices))
        return step.backend.run(op, q, step.cos_sin(rope), sinks, view, step.cursor)

    def buffer(self, step: Step, name: str) -> mx.array:
        """The buffer `name`, without the spare slots that `cache.slots` may have given it."""
        buffer, batch = self.arrays[name], step.tokens.shape[0]
        return buffer if buffer.shape[0] == batch else buffer[:batch]

    def append(self, step: Step, name: str, rows: mx.array) -> None:
        """Write into the buffer `name` the stored rows of the groups that this chunk completes."""
        # A new handle, so that the write cannot reach a copy of this cache. MLX still writes in
        # place when nothing else holds the buffer.
        buffer = self.arrays[name] = mx.array(self.arrays[name])
        buffer[step.batch_rows(), step.groups(self.layout.ratio)] = rows

    def _mark(
        self, step: Step, name: str, ring: mx.array, new: Callable[[slice, slice], mx.array]
    ) -> list[mx.array]:
        """Keep what the ring `name` held at each mark. `new` slices this chunk's entries."""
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


def query_slices(step: Step, keys: int) -> Iterator[tuple[slice, mx.array]]:
    """Runs of the chunk's tokens that score so many keys in one dispatch, each with its cursor."""
    batch, tokens = step.tokens.shape
    size = max(1, _SCORES_PER_DISPATCH // (batch * keys))
    if step.edited("attn.index_scores"):
        size = tokens  # An edit is given the whole chunk, at this name as at any other.
    for start in range(0, tokens, size):
        yield (
            slice(start, start + size),
            step.cursor + mx.array([start, 0]) if start else step.cursor,
        )
