"""Feeds tokens to a model: checks them, cuts them into chunks, and keeps the cache in step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mlx.core as mx

from ..backend import Backend
from ..cache import LayerCache, Step
from ..errors import Error
from ..ops.index_scores import KEY_BLOCK
from ..ops.matvec import MAX_TOKENS
from .compiled import CompiledSteps

if TYPE_CHECKING:
    from .v4 import Model

CHUNK = 4096
"""The most tokens, over the whole batch, in one pass. It bounds scratch memory."""


class Driver:
    def __init__(self) -> None:
        self._compiled = CompiledSteps()

    def __deepcopy__(self, memo: dict[int, Any]) -> Driver:
        return Driver()

    def feed(self, model: Model, tokens: mx.array, cache: list[LayerCache] | None) -> mx.array:
        tokens = _checked(tokens)
        if cache is None and (model.training or model.backend.target is None):
            return model.forward(*differentiable_pass(model, tokens))[0]
        cache = model.make_cache() if cache is None else cache
        _check_cache(model, cache, tokens.shape[0])
        size = max(1, CHUNK // tokens.shape[0])
        if tokens.shape[1] <= size:
            return self._chunk(model, tokens, cache)
        starts = range(0, tokens.shape[1], size)
        return mx.concatenate(
            [self._chunk(model, tokens[:, s : s + size], cache) for s in starts], 1
        )

    def _chunk(self, model: Model, tokens: mx.array, cache: list[LayerCache]) -> mx.array:
        batch, count = tokens.shape
        for entry in cache:
            entry.reserve(batch, count)
        offsets, lengths = cache[0].offsets, [count] * batch
        # The pass works on copies, so that an error or Ctrl-C leaves the cache as it was.
        scratch = [LayerCache(entry.layout, dict(entry.arrays)) for entry in cache]
        if model.backend.compiles and tokens.size <= MAX_TOKENS:
            logits = self._compiled.run(model, tokens, offsets, lengths, scratch)
        else:
            logits, _ = model.forward(Step.at(model.backend, tokens, offsets, lengths), scratch)
        for entry, updated in zip(cache, scratch, strict=True):
            entry.arrays = updated.arrays
            entry.advance(lengths)
        # Whoever evaluates the logits then evaluates the cache, or its graph would grow unseen.
        return mx.depends(logits, [array for entry in cache for array in entry.arrays.values()])


def differentiable_pass(model: Model, tokens: mx.array) -> tuple[Step, list[LayerCache]]:
    """The arguments of `model.forward` for whole sequences on the reference ops.

    Kernels have no gradients, and neither do packed rows.
    """
    batch, count = tokens.shape
    cache = [LayerCache(model.layout(layer).differentiable()) for layer in model.layers]
    for entry in cache:
        entry.reserve(batch, count, growth=4 * KEY_BLOCK)
    return Step.at(Backend(), tokens, [0] * batch, [count] * batch), cache


def _checked(tokens: Any) -> mx.array:
    tokens = tokens if isinstance(tokens, mx.array) else mx.array(tokens)
    if tokens.ndim != 2 or not tokens.size or not mx.issubdtype(tokens.dtype, mx.integer):
        raise Error(
            f"The model takes integer token ids of shape [batch, tokens], not {tokens.dtype} of "
            f"shape {list(tokens.shape)}. For one prompt, pass mx.array([tokenizer.encode(text)])."
        )
    return tokens.astype(mx.int32)


def _check_cache(model: Model, cache: Any, batch: int) -> None:
    if (
        len(cache) != len(model.layers)
        or not all(isinstance(entry, LayerCache) for entry in cache)
        or any(
            entry.layout != model.layout(layer)
            for entry, layer in zip(cache, model.layers, strict=True)
        )
    ):
        raise Error(
            "This cache was not made for this model, or for its dtype and round_trips. "
            "Start from model.make_cache()."
        )
    if cache[0].offsets and len(cache[0].offsets) != batch:
        raise Error(
            f"The cache holds {len(cache[0].offsets)} sequences, but the call has {batch}. "
            "Keep the batch size, or start from model.make_cache()."
        )
