"""One layer's part of the cache. Its methods call the ops, so this is where kernels plug in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from ..config import Rope
from ..formats.matrix import Matrix
from ..ops.attend import Attend, KVView
from ..ops.fused_attention import FusedAttention
from ..ops.index_queries import IndexQueries
from ..ops.index_scores import IndexScores, QueriesAndScores, whole_blocks
from ..ops.linear import groups_matvec, project_groups
from ..ops.top_k import TopK
from ..ops.window import WindowRows
from . import rings, views
from .entry import BaseLayerCache
from .layout import Layout
from .step import Mark, Step

_SCORES_PER_DISPATCH = 1 << 26
"""Bounds the indexer's scratch memory, and the time of one dispatch, at any context."""


class Sliding(NamedTuple):
    """An update of the window that has not run yet."""

    op: WindowRows
    args: tuple[Any, ...]
    """Its `kv`, `norm` and `others`."""
    rings: tuple[str, ...]
    """The names of the arrays that it replaces."""


class LayerCache(BaseLayerCache):
    """The sliding window, the compressed rows, the index keys and the open groups of one layer.

    mlx-lm saves this class by its bare name, so the name cannot change.
    """

    fuses: ClassVar[bool] = True
    """Whether `attend` can take a `Sliding` window and `wo_a`."""

    def __init__(self, layout: Layout, arrays: dict[str, mx.array] | None = None) -> None:
        super().__init__(layout, arrays)
        self.marked: dict[tuple[Mark, str], mx.array] = {}
        """During a pass, what each ring held at each of the step's marks, for the snapshots."""

    def slide(self, step: Step, rope: Rope, kv: mx.array, norm: mx.array) -> KVView:
        """Put this chunk's KV rows in the window, and return the window as its queries see it."""
        return self._slide(step, rope, self._sliding(kv, norm, {}))

    def slide_for_attention(
        self, step: Step, rope: Rope, kv: mx.array, norm: mx.array, **waiting: Sequence[mx.array]
    ) -> KVView | Sliding:
        """As `slide`, but it may leave the work to the launch of `attend`, which must follow.

        In a step that completes no group, `waiting` holds each compressor's values and gates, by
        the name of its buffer. The same launch stores them, and `compress` need not be called.
        """
        sliding = self._sliding(kv, norm, waiting)
        later = self.fuses and step.fuses(step.backend.tuning.fused_window)
        return sliding if later else self._slide(step, rope, sliding)

    def _sliding(
        self, kv: mx.array, norm: mx.array, waiting: Mapping[str, Sequence[mx.array]]
    ) -> Sliding:
        layout, opened = self.layout, {f"open_{name}": inputs for name, inputs in waiting.items()}
        shapes = tuple(layout.compressors[name].ring_shape for name in waiting)
        op = WindowRows(layout.rows, layout.slots, layout.eps, shapes)
        others = [(*inputs, self.arrays[name]) for name, inputs in opened.items()]
        return Sliding(op, (kv, norm, *others), ("window", *opened))

    def _slide(self, step: Step, rope: Rope, sliding: Sliding) -> KVView:
        (kv, norm, *others), ring = sliding.args, self.arrays["window"]
        cos_sin = step.cos_sin(rope)
        new, *later = step.backend.run(sliding.op, kv, norm, cos_sin, ring, step.cursor, *others)
        self.arrays.update(zip(sliding.rings, later, strict=True))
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
        score, count, indices = IndexScores(keys, heads, ratio), whole_blocks(visible), []
        (q, scores_of), stored = scorer(step, rope, q, score, count), self.buffer(step, "keys")
        for at, cursor in query_slices(step, count):
            scores = scores_of(q[:, at], weights[:, at], stored, cursor, count)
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
        window: KVView | Sliding,
        rows: mx.array | None,
        indices: mx.array | None,
        wo_a: Matrix | None = None,
    ) -> mx.array:
        """Attention over the window and the compressed `rows`: those at `indices`, or else all.

        Given `wo_a`, for a single token, the result is the heads' product with that.
        """
        layout, backend, edited = self.layout, step.backend, step.edited("attn.selected")
        if edited and indices is not None:
            indices = views.without_repeats(indices)
        (batch, tokens, _), heads, cos_sin = q.shape, sinks.size, step.cos_sin(rope)
        split = batch * tokens < backend.tuning.split_attention_below
        op = layout.attention(heads, 0 if indices is None else indices.shape[-1], split)
        op = replace(op, ringless=True) if step.ringless else op
        compressed = (rows, step.extents[layout.ratio].visible, indices) if layout.ratio else ()

        if not edited and not step.hooked(*views.ATTENTION):
            out = self._fused(step, op, (q, cos_sin, sinks), window, compressed, wo_a)
            if out is not None:
                return out
        window = self._slide(step, rope, window) if isinstance(window, Sliding) else window
        view = KVView(window.ring, window.new_kv, *compressed)
        views.show_attention(step, op, q, cos_sin, sinks, view)
        if edited and indices is not None:
            view = view._replace(indices=views.ascending(indices))
        out = backend.run(op, q, cos_sin, sinks, view, step.cursor)
        return project_groups(backend, out, wo_a) if wo_a else out

    def _fused(
        self,
        step: Step,
        attend: Attend,
        queries: tuple[mx.array, mx.array, mx.array],
        window: KVView | Sliding,
        compressed: tuple[Any, ...],
        wo_a: Matrix | None,
    ) -> mx.array | None:
        """The result of `attend` in fewer launches, if anything can be joined to attention."""
        sliding = window if isinstance(window, Sliding) else None
        if not (sliding or wo_a):
            return None
        output = groups_matvec(step.backend, queries[0], wo_a) if wo_a else None
        op = FusedAttention(attend, sliding.op if sliding else None, output)
        if (wo_a and not output) or op.unsupported():
            return None
        ring = self.arrays["window"]
        own = window[:2] if isinstance(window, KVView) else (ring, ring)
        args = KVView(*own, *compressed), step.cursor, sliding.args if sliding else ()
        out, *rings = step.backend.run(op, *queries, *args, [wo_a] if wo_a else [])
        self.arrays.update(zip(sliding.rings if sliding else (), rings, strict=True))
        return out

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


def scorer(
    step: Step, rope: Rope, q: mx.array, op: IndexScores, count: int
) -> tuple[mx.array, Callable[..., mx.array]]:
    """The indexer's queries, and a function that takes them as `op` does.

    For a single token that function may rotate and round them itself, and spare a launch.
    """
    backend, cos_sin, fused = step.backend, step.cos_sin(rope), QueriesAndScores(op)
    if step.fuses(count <= backend.tuning.fused_index_keys) and not fused.unsupported():
        return q, partial(backend.run, fused, cos_sin)
    return backend.run(IndexQueries(op.keys, op.heads), q, cos_sin), partial(backend.run, op)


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
