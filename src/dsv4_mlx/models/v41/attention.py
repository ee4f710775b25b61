"""V4.1's attention, in which most layers read the rows and the picks of a layer below."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn

from ...cache import LayerCache, Step
from ...config import LayerPlan
from ...config.v41 import Config41
from ...layers.attention import AttentionCore
from ...layers.linear import Norm, project
from ...ops.shortlist import Shortlist


class PairCompressor(nn.Module):
    """Makes a latent of each pair of tokens or, at ratio 1, of each token."""

    def __init__(self, config: Config41, plan: LayerPlan) -> None:
        super().__init__()
        self.wkv = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        if plan.ratio > 1:
            self.wgate = nn.Linear(config.hidden_size, config.head_dim, bias=False)
        self.norm = Norm(config.head_dim, config.rms_norm_eps)

    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, groups, width]`, not yet normed, for the groups that this chunk completes."""
        if "wgate" not in self:
            return project(step.backend, x, [self.wkv])[0][:, : step.extents[1].closing]
        return cache.pool(step, *project(step.backend, x, precise=[self.wkv, self.wgate]))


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
        self.rope, self.topk = plan.rope, config.index_topk
        sizes = config.candidate_topk_blocks, config.candidate_block_size
        self._shortlist = Shortlist(*sizes) if plan.shortlists else None

    def __call__(self, q: mx.array, weights: mx.array, step: Step) -> mx.array:
        source, within = step.shared.source, step.shared.blocks
        assert source is not None
        indices, made = source.select(
            step, self.rope, q, weights, self.topk, self._shortlist, within
        )
        step.shared.blocks = made or within
        return indices


class SharedAttention(AttentionCore):
    def __init__(self, config: Config41, plan: LayerPlan) -> None:
        super().__init__(config, plan)
        self.compressor = PairCompressor(config, plan) if plan.compresses else None
        self.indexer = SharedIndexer(config, plan) if plan.indexed else None

    def make_rows(self, x: mx.array, step: Step, cache: LayerCache) -> None:
        """Append the rows and the keys that this layer makes, if any. It precedes the call."""
        compressor, indexer = self.compressor, self.indexer
        if compressor and indexer and (latent := compressor(x, step, cache)).size:
            (keys,) = project(step.backend, latent, [indexer.wk], norm=compressor.norm)
            cache.append(step, self.rope, "rows", latent, compressor.norm.weight)
            cache.append(step, self.rope, "keys", keys, indexer.k_norm.weight)

    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, tokens, hidden]` -> the same."""
        backend, indexer, shared = step.backend, self.indexer, step.shared
        precise = [indexer.weights_proj] if indexer else []
        latent, kv, *weights = project(backend, x, [self.wq_a, self.wkv], precise=precise)
        queries = [self.wq_b, indexer.wq_b] if indexer else [self.wq_b]
        q, *index_q = project(backend, latent, queries, norm=self.q_norm)

        window = cache.slide(step, self.rope, kv, self.kv_norm.weight)
        if self.compressor:
            shared.source = cache
        if indexer:
            shared.indices = indexer(index_q[0], weights[0], step)
        indices = shared.indices if cache.layout.ratio else None
        return self.output(cache.attend(step, self.rope, q, self.attn_sink, window, indices), step)
