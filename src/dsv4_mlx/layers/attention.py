"""Attention over a short window of raw rows and a long history of compressed ones."""

from __future__ import annotations

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear

from ..backend import Backend
from ..cache import LayerCache, Step, views
from ..cache.layer import Sliding
from ..config import Config, LayerPlan
from ..ops.attend import KVView
from .linear import Norm, matrix_of, project, project_groups


class Compressor(nn.Module):
    """Pools each group of tokens into one row of the cache's buffer `into`."""

    def __init__(self, config: Config, plan: LayerPlan, width: int, into: str) -> None:
        super().__init__()
        # Overlapping groups use each token twice, through separate channels.
        channels = width * (2 if plan.overlaps else 1)
        self.wkv = nn.Linear(config.hidden_size, channels, bias=False)
        self.wgate = nn.Linear(config.hidden_size, channels, bias=False)
        self.ape = mx.zeros((plan.ratio, channels))
        self.norm = Norm(width, config.rms_norm_eps)
        self.rope, self.into = plan.rope, into

    def __call__(self, values: mx.array, gates: mx.array, step: Step, cache: LayerCache) -> None:
        cache.compress(step, self.rope, self.into, values, gates, self.ape, self.norm.weight)


class Indexer(nn.Module):
    """Picks the compressed rows that a token attends to, by scoring small keys of its own."""

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = nn.Linear(config.q_lora_rank, heads * width, bias=False)
        self.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        self.compressor = Compressor(config, plan, width, into="keys")
        self.rope, self.topk = plan.rope, config.index_topk

    def __call__(self, q: mx.array, weights: mx.array, step: Step, cache: LayerCache) -> mx.array:
        return step.hook("attn.selected", cache.select(step, self.rope, q, weights, self.topk))


class AttentionCore(nn.Module):
    """The weights that every layer's attention has: low-rank queries, one KV head, the output."""

    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__()
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        groups, eps = config.o_groups, config.rms_norm_eps
        self.wq_a = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_norm = Norm(config.q_lora_rank, eps)
        self.wq_b = nn.Linear(config.q_lora_rank, heads * width, bias=False)
        self.wkv = nn.Linear(hidden, width, bias=False)
        self.kv_norm = Norm(width, eps)
        self.attn_sink = mx.zeros((heads,))
        self.wo_a = SwitchLinear(heads * width // groups, config.o_lora_rank, groups, bias=False)
        self.wo_b = nn.Linear(groups * config.o_lora_rank, hidden, bias=False)
        self.rope, self.groups = plan.rope, groups

    def attend(
        self,
        q: mx.array,
        window: KVView | Sliding,
        rows: mx.array | None,
        indices: mx.array | None,
        step: Step,
        cache: LayerCache,
    ) -> mx.array:
        """From the queries to the sublayer's output."""
        count = self.attn_sink.size
        q = step.hook_heads("attn.queries", q, count)
        attend = partial(cache.attend, step, self.rope, q, self.attn_sink, window, rows, indices)
        merges = cache.fuses and step.fuses(step.backend.tuning.fused_merge)
        if merges and not step.hooked("attn.heads") and (wo_a := matrix_of(self.wo_a)):
            return project(step.backend, attend(wo_a), [self.wo_b])[0]
        return self.output(step.hook_heads("attn.heads", attend(), count), step.backend)

    def output(self, heads: mx.array, backend: Backend) -> mx.array:
        low = project_groups(backend, heads, self.wo_a, self.groups)
        return project(backend, low, [self.wo_b])[0]


class Attention(AttentionCore):
    def __init__(self, config: Config, plan: LayerPlan) -> None:
        super().__init__(config, plan)
        self.compressor = Compressor(config, plan, config.head_dim, "rows") if plan.ratio else None
        self.indexer = Indexer(config, plan) if plan.indexed else None

    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        """`[batch, tokens, hidden]` -> the same."""
        backend, indexer = step.backend, self.indexer
        compressors = [c for c in (self.compressor, indexer and indexer.compressor) if c]

        # Every projection of x is one launch, and every projection of the query latent another.
        # The compressors' and the indexer's stay float32: rounding would change rows and top-k.
        precise = [w for c in compressors for w in (c.wkv, c.wgate)]
        precise += [indexer.weights_proj] if indexer else []
        latent, kv, *pooled = project(backend, x, [self.wq_a, self.wkv], precise=precise)
        queries = [self.wq_b, indexer.wq_b] if indexer else [self.wq_b]
        q, *index_q = project(backend, latent, queries, norm=self.q_norm)

        inputs = {c.into: (pooled[2 * n], pooled[2 * n + 1]) for n, c in enumerate(compressors)}
        closing = inputs and step.extents[cache.layout.ratio].closing
        if not closing and not step.hooked("attn.rows", *views.POOLING.values()):
            # Most decode steps complete no group, so the compressors need no launch of their own.
            window = cache.slide_for_attention(step, self.rope, kv, self.kv_norm.weight, **inputs)
        else:
            window = cache.slide_for_attention(step, self.rope, kv, self.kv_norm.weight)
            for compressor in compressors:
                compressor(*inputs[compressor.into], step, cache)
        indices = indexer(index_q[0], pooled[-1], step, cache) if indexer else None
        rows = cache.buffer(step, "rows") if self.compressor else None
        return self.attend(q, window, rows, indices, step, cache)
