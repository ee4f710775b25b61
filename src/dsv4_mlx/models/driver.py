"""Feeds tokens to a model: checks them, cuts them into chunks, and keeps the cache in step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np

from ..cache import LayerCache, Layout, Step, snapshots
from ..cache.history import History
from ..cache.step import Mark
from ..cache.whole import check_snapshots, commit, histories_of
from ..errors import Error
from ..ops.cursor import RING_SLACK
from ..ops.index_scores import KEY_BLOCK
from ..ops.matvec import MAX_TOKENS
from .compiled import CompiledSteps

if TYPE_CHECKING:
    from .v4 import Model

CHUNK = 4096
"""The most tokens, over the whole batch, in one pass. It bounds scratch memory."""
_CATCH_UP = 2048
"""Tokens in one pass when a trimmed cache reads them again."""


class Driver:
    def __init__(self) -> None:
        self._compiled = CompiledSteps()
        self._layouts: tuple[Any, list[Layout]] = None, []

    def __deepcopy__(self, memo: dict[int, Any]) -> Driver:
        return Driver()

    def feed(
        self, model: Model, tokens: mx.array, cache: list[LayerCache] | None
    ) -> tuple[mx.array, mx.array]:
        """What `model.forward` gives, for any number of tokens."""
        tokens = _checked(tokens)
        if cache is None and (model.training or model.backend.target is None):
            return model.forward(*differentiable_pass(model, tokens))
        cache = model.make_cache() if cache is None else cache
        if any(history.stale for history in self._check(model, cache, tokens.shape[0])):
            with model.backend.replaying():
                self._catch_up(model, cache)
        size = max(1, CHUNK // tokens.shape[0])
        if tokens.shape[1] <= size:
            return self._chunk(model, tokens, cache)
        starts = range(0, tokens.shape[1], size)
        chunks = [self._chunk(model, tokens[:, s : s + size], cache) for s in starts]
        logits, features = (mx.concatenate(list(part), 1) for part in zip(*chunks, strict=True))
        return logits, features

    def _chunk(
        self, model: Model, tokens: mx.array, cache: list[LayerCache]
    ) -> tuple[mx.array, mx.array]:
        batch, count = tokens.shape
        # The pass works on copies, so that an error or Ctrl-C leaves the cache as it was.
        work = [entry.__copy__() for entry in cache]
        for entry in work:
            entry.reserve(batch, count)
        first = work[0]
        offsets, before = first.offsets, first.histories or (History(),) * batch
        lengths = [min(count, left) for left in first.unpadded or [count] * batch]
        marks = [
            Mark(row, position, position - history.length)
            for row, history in enumerate(before)
            for position in history.due(lengths[row])
        ]
        decoding = tokens.size <= MAX_TOKENS and count <= RING_SLACK
        if count > MAX_TOKENS or not any(offsets):
            self._compiled.forget()
        if model.backend.compiles and decoding:
            logits, features = self._compiled.run(model, tokens, offsets, lengths, work)
        else:
            step = Step.at(model.backend, tokens, offsets, lengths)
            step.marks = [mark for mark in marks if lengths[mark.row] - mark.tokens > RING_SLACK]
            logits, features = model.forward(step, work)

        digest = model.backend.alterations
        after = [h.fed(tokens, row, lengths[row], digest) for row, h in enumerate(before)]
        made = [snapshots.take(work, mark) for mark in marks]
        for mark, snapshot in zip(marks, made, strict=True):
            after[mark.row] = after[mark.row].with_snapshot(mark.position, snapshot)
        first.histories, offsets = tuple(after), [history.length for history in after]
        if first.unpadded:
            first.unpadded = [max(left - count, 0) for left in first.unpadded]
        for entry in work:
            entry.offsets, entry.marked = offsets, {}
            made += entry.arrays.values()
        # Whoever evaluates the logits then evaluates the cache, or its graph would grow unseen.
        # The features are not tied: a caller that kept them lazy would hold the row buffers.
        logits = mx.depends(logits, made)
        commit(cache, work)
        return logits, features

    def _catch_up(self, model: Model, cache: list[LayerCache]) -> None:
        """Finish long trims. Each sequence goes alone, so that the others cost nothing."""
        check_snapshots(cache)
        rows = [[entry.extract(row) for entry in cache] for row in range(len(cache[0].offsets))]
        for row in rows:
            if row[0].histories[0].stale:
                tokens = _to_read_again(model, row[0].histories[0])
                snapshots.restore(row)
                for start in range(0, len(tokens), _CATCH_UP):
                    self._chunk(model, mx.array(tokens[None, start : start + _CATCH_UP]), row)
                    mx.eval([entry.state for entry in row])
        merged = [LayerCache.merge(entries) for entries in zip(*rows, strict=True)]
        merged[0].unpadded = cache[0].unpadded
        commit(cache, merged)

    def _check(self, model: Model, cache: Any, batch: int) -> tuple[History, ...]:
        """The histories of `cache`, if it suits the model and the call."""
        key = ([layer.plan for layer in model.layers], model.dtype, model.round_trips)
        if key != self._layouts[0]:
            self._layouts = key, [model.layout(layer) for layer in model.layers]
        layouts = self._layouts[1]
        if [getattr(entry, "layout", None) for entry in cache] != layouts:
            raise Error(
                "This cache was not made for this model, or for its dtype and round_trips. "
                "Start from model.make_cache()."
            )
        if cache[0].layout is not layouts[0]:
            # The same objects compare at once in every later call.
            for entry, layout in zip(cache, layouts, strict=True):
                entry.layout = layout
        histories = histories_of(cache)
        for held in (histories, cache[0].unpadded):
            if held and len(held) != batch:
                raise Error(
                    f"The cache holds {len(held)} sequences, but the call has {batch}. "
                    "Keep the batch size, or start from model.make_cache()."
                )
        return histories


def differentiable_pass(model: Model, tokens: mx.array) -> tuple[Step, list[LayerCache]]:
    """The arguments of `model.forward` for whole sequences on the reference ops.

    Kernels have no gradients, and neither do packed rows.
    """
    batch, count = tokens.shape
    cache = [LayerCache(model.layout(layer).differentiable()) for layer in model.layers]
    for entry in cache:
        entry.reserve(batch, count, growth=4 * KEY_BLOCK)
    return Step.at(model.backend.without_kernels(), tokens, [0] * batch, [count] * batch), cache


def _checked(tokens: Any) -> mx.array:
    tokens = tokens if isinstance(tokens, mx.array) else mx.array(tokens)
    if tokens.ndim != 2 or not tokens.size or not mx.issubdtype(tokens.dtype, mx.integer):
        raise Error(
            f"The model takes integer token ids of shape [batch, tokens], not {tokens.dtype} of "
            f"shape {list(tokens.shape)}. For one prompt, pass mx.array([tokenizer.encode(text)])."
        )
    return tokens.astype(mx.int32)


def _to_read_again(model: Model, history: History) -> np.ndarray:
    start = history.start_for(history.length)
    if history.read_under(start) - {model.backend.alterations}:
        raise Error(
            f"This cache was trimmed, so tokens {start} to {history.length} must be read again, "
            "but they were read under other steering than is in force now. Call "
            f"dsv4_mlx.cache.rewind(cache, {history.length}) and feed them as you want them read."
        )
    tokens = history.tokens.read()[start:]
    if tokens.max(initial=0) >= model.config.vocab_size:
        raise Error(
            f"This cache holds token id {tokens.max()}, which the model does not have. "
            "Start from model.make_cache()."
        )
    return tokens
