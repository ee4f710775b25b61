"""V4.1's attention, in which most layers reuse the compressed rows and top-k of a layer below.

What they share travels in `step.shared`: the latest buffers of `rows` and `keys`, the latest top-k
`indices`, and the `candidates` to which the later indexers are held.
"""

from __future__ import annotations

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ...cache import LayerCache, Step, views
from ...cache.layer import query_slices, scorer
from ...cache.layout import SharedLayout
from ...config import LayerPlan
from ...config.v41 import Config41
from ...layers.attention import AttentionCore
from ...layers.linear import Norm, project
from ...ops.index_scores import IndexScores, whole_blocks
from ...ops.pack import PackRows
from ...ops.shortlist import Shortlist, rows_at
from ...ops.top_k import TopK


class PairCompressor(nn.Module):
    """Makes a latent of each pair of tokens or, at ratio 1, of each token."""

    def __init__(self, config: Config41, plan: LayerPlan) -> None:
        super().__init__()
        self.wkv = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        if plan.ratio > 1:
            self.wgate = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        self.norm = Norm(config.head_dim, config.rms_norm_eps)

    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, groups, width]`, before the norm, for the groups that this chunk completes."""
        if "wgate" not in self:
            return project(step.backend, x, [self.wkv])[0][:, : step.extents[1].closing]
        values, gates = project(step.backend, x, precise=[self.wkv, self.wgate])
        op, ring = cache.layout.compressors["rows"], cache.arrays["open_rows"]
        op = replace(op, closes=step.extents[op.ratio].closing > 0)
        views.show_pooling(step, "rows", op, values, gates, mx.array(0), ring)
        pooled, cache.arrays["open_rows"] = step.backend.run(
            op, values, gates, step.groups(op.ratio), ring, step.cursor
        )
        return pooled


class SharedIndexer(nn.Module):
    """Picks rows by the keys of the layer that made them. Only that layer has `wk`."""

    def __init__(self, config: Config41, plan: LayerPlan) -> None:
        super().__init__()
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank, heads * width, bias=False)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        if plan.compresses:
            self.wk = nn.Linear(config.head_dim, width, bias=False)
            self.k_norm = Norm(width, config.rms_norm_eps)
        self.rope, self.topk, self.width = plan.rope, config.index_topk, width
        self.shortlists = plan.shortlists
        self.blocks, self.block = config.candidate_topk_blocks, config.candidate_block_size

    def __call__(self, q: mx.array, weights: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, tokens, k]`: the top-k indices of the compressed rows; -1 for none.

        One layer also leaves the best blocks of rows as `candidates`, and the layers above score
        only those. It leaves none while they would hold every row.
        """
        assert isinstance(cache.layout, SharedLayout)
        run, ratio, heads = step.backend.run, cache.layout.ratio, weights.shape[2]
        keys, within = cache.layout.key_format(self.width), step.shared.get("candidates")
        visible, shortlist = step.extents[ratio].visible, Shortlist(self.blocks, self.block)
        shortlists = self.shortlists and visible > self.blocks * self.block
        count = whole_blocks(visible if within is None else within.shape[2] * self.block)
        score = IndexScores(keys, heads, ratio, 0 if within is None else self.block)
        q, scores_of = scorer(step, self.rope, q, score, count)
        indices, candidates = [], []
        for at, cursor in query_slices(step, count):
            only = [] if within is None else [within[:, at]]
            scores = scores_of(q[:, at], weights[:, at], step.shared["keys"], cursor, count, *only)
            if step.hooked("attn.index_scores"):
                by_row = _by_row(scores, only[0], self.block, visible) if only else scores
                edited = step.hook("attn.index_scores", by_row[..., :visible])
                if step.edited("attn.index_scores"):
                    edited = mx.concatenate([edited, by_row[..., visible:]], axis=-1)
                    places = _places(scores, only[0], self.block, visible) if only else None
                    scores = edited if places is None else _by_place(edited, places, visible)
            best = run(TopK(self.topk), scores)
            indices.append(rows_at(only[0], self.block, best) if only else best)
            if shortlists:
                merits = shortlist.merits(scores, cursor, ratio)
                candidates.append(run(TopK(self.blocks), merits))
        if shortlists:
            step.shared["candidates"] = mx.concatenate(candidates, axis=1)
        return mx.concatenate(indices, axis=1)


def _by_row(scores: mx.array, blocks: mx.array, size: int, count: int) -> mx.array:
    """The candidates' scores, placed among all `count` rows. The others were never scored."""
    unscored = mx.full((*scores.shape[:2], count + 1), -mx.inf)
    return mx.put_along_axis(unscored, _places(scores, blocks, size, count), scores, axis=-1)


def _by_place(by_row: mx.array, places: mx.array, count: int) -> mx.array:
    """The inverse of `_by_row`."""
    return mx.where(places < count, mx.take_along_axis(by_row, places, axis=-1), -mx.inf)


def _places(scores: mx.array, blocks: mx.array, size: int, count: int) -> mx.array:
    """The row that each candidate's score is for, or `count` if there is none."""
    rows = rows_at(blocks, size, mx.broadcast_to(mx.arange(scores.shape[-1]), scores.shape))
    return mx.stop_gradient(mx.where((rows >= 0) & (rows < count), rows, count))


class SharedAttention(AttentionCore):
    def __init__(self, config: Config41, plan: LayerPlan) -> None:
        super().__init__(config, plan)
        self.compressor = PairCompressor(config, plan) if plan.compresses else None
        self.indexer = SharedIndexer(config, plan) if plan.indexed else None

    def make_rows(self, x: mx.array, step: Step, cache: LayerCache) -> None:
        """Append the rows and the keys that this layer makes, if any. It precedes the call."""
        compressor, indexer, layout = self.compressor, self.indexer, cache.layout
        if not (compressor and indexer):
            return
        if not (latent := compressor(x, step, cache)).size:
            step.show("attn.rows", lambda: latent)
            return
        (keys,) = project(step.backend, latent, [indexer.wk], norm=compressor.norm)
        cos_sin = step.group_cos_sin(self.rope, layout.ratio)
        for name, new, norm in (("rows", latent, compressor.norm), ("keys", keys, indexer.k_norm)):
            op = PackRows(layout.buffers[name], layout.eps)
            new = step.backend.run(op, new, norm.weight, cos_sin)
            cache.append(step, name, views.hook_rows(step, op.rows, new) if name == "rows" else new)

    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, tokens, hidden]` -> the same."""
        backend, indexer, shared = step.backend, self.indexer, step.shared
        precise = [indexer.weights_proj] if indexer else []
        latent, kv, *weights = project(backend, x, [self.wq_a, self.wkv], precise=precise)
        queries = [self.wq_b, indexer.wq_b] if indexer else [self.wq_b]
        q, *index_q = project(backend, latent, queries, norm=self.q_norm)

        window = cache.slide_for_attention(step, self.rope, kv, self.kv_norm.weight)
        if self.compressor:
            shared["rows"], shared["keys"] = cache.buffer(step, "rows"), cache.buffer(step, "keys")
        if indexer:
            shared["indices"] = indexer(index_q[0], weights[0], step, cache)
        rows = indices = None
        if cache.layout.ratio:
            rows, indices = shared["rows"], step.hook("attn.selected", shared["indices"])
        return self.attend(q, window, rows, indices, step, cache)
