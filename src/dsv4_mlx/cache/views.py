"""Hook points for values that stay inside kernels or are stored packed. Plain MLX makes them."""

from __future__ import annotations

import mlx.core as mx

from ..formats.rows import RowFormat
from ..ops.attend import Attend, KVView
from ..ops.compress import Pooling
from .step import Step

POOLING = {"rows": "attn.pooling", "keys": "attn.index_pooling"}
"""The hook point of each buffer's compressor."""

ATTENTION = ("attn.weights.window", "attn.weights.compressed", "attn.weights.sink", "attn.shares")
_ATTENTION_TOKENS = 128
"""Attention weights are computed for this many tokens at a time, to bound scratch memory."""


def show_pooling(
    step: Step,
    buffer: str,
    op: Pooling,
    values: mx.array,
    gates: mx.array,
    ape: mx.array,
    ring: mx.array,
) -> None:
    """Each token's weight in each compressed row that this chunk completes."""

    def weights() -> mx.array:
        if groups := step.extents[op.ratio].closing:
            return op.pooling(mx.stack([values, gates], axis=2), ape, ring, step.cursor, groups)[0]
        return mx.zeros((values.shape[0], 0, op.span, op.rows.width))

    step.show(POOLING[buffer], weights)


def hook_rows(step: Step, format: RowFormat, stored: mx.array) -> mx.array:
    """The compressed rows on their way into the cache. Hooks see them dequantised."""
    if not step.hooked("attn.rows"):
        return stored
    if not stored.size:
        step.hook("attn.rows", mx.zeros((stored.shape[0], 0, format.width)))
        return stored
    rows = format.unpack(stored)
    if (edited := step.hook("attn.rows", rows)) is rows:
        return stored
    # Quantising a second time could choose other scales for a row that was left alone.
    as_before = stored if stored.dtype == mx.uint8 else edited.astype(stored.dtype)
    return mx.where((edited == rows).all(axis=-1, keepdims=True), as_before, format.pack(edited))


def without_repeats(indices: mx.array) -> mx.array:
    """Edited top-k indices, with -1 in place of each repeat of a row."""
    order = mx.argsort(indices, axis=-1)
    ranked = mx.take_along_axis(indices, order, axis=-1)
    previous = mx.pad(ranked[..., :-1], [(0, 0), (0, 0), (1, 0)], constant_values=-1)
    return mx.put_along_axis(indices, order, mx.where(ranked == previous, -1, ranked), axis=-1)


def ascending(indices: mx.array) -> mx.array:
    """Edited top-k indices as `TopK` gives them and the attention kernel needs them: -1s last."""
    return mx.sort(indices.astype(mx.uint32), axis=-1).astype(mx.int32)


def show_attention(
    step: Step, op: Attend, q: mx.array, cos_sin: mx.array, sinks: mx.array, view: KVView
) -> None:
    """The softmax weights of the window, the compressed rows and the sink."""
    if not step.hooked(*ATTENTION):
        return
    for start in range(0, q.shape[1], _ATTENTION_TOKENS):
        at = slice(start, min(start + _ATTENTION_TOKENS, q.shape[1]))
        window, *middle, sink = op.weights(q, cos_sin, sinks, view, step.cursor, at)[0]
        compressed = middle[0] if middle else sink[..., :0]
        # The op weighs every row that any of these tokens sees. Each token has its own band.
        band = mx.arange(at.stop - start)[:, None] + mx.arange(op.window)
        window = mx.take_along_axis(window, band[None, :, None], axis=-1)
        shares = mx.stack([part.sum(axis=-1) for part in (window, compressed, sink)], axis=-1)
        for kind, value in zip(ATTENTION, (window, compressed, sink[..., 0], shares), strict=True):
            step.hook(kind, value)
