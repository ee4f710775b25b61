"""Feeds tokens to a model: checks them, cuts them into chunks, and keeps the cache in step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np

from ..cache import LayerCache, Layout, Step, fork, snapshots
from ..cache.history import History
from ..cache.sequence import check_snapshots, commit, histories_of
from ..cache.step import Mark
from ..errors import Error
from ..ops.cursor import RING_SLACK
from ..ops.index_scores import KEY_BLOCK
from ..ops.matvec import MAX_TOKENS
from .graphs import CompiledSteps
from .overlap import Flow

if TYPE_CHECKING:
    from ..models.v4.model import Model

CHUNK = 4096
"""The most tokens, over the whole batch, in one pass. It bounds scratch memory."""
_CATCH_UP = 2048
"""Tokens in one pass when a trimmed cache reads them again."""
PACED_FROM = 512
"""From this many tokens on, a pass is computed while it is built, two layers at a time."""

Outputs = tuple[mx.array, mx.array]
"""Logits, and what a drafter goes on from."""


class Driver:
    def __init__(self) -> None:
        self._compiled = CompiledSteps()
        self._layouts: tuple[Any, list[Layout]] = None, []

    def __deepcopy__(self, memo: dict[int, Any]) -> Driver:
        return type(self)()

    def feed(self, model: Model, tokens: mx.array, cache: list[LayerCache] | None) -> Outputs:
        """What `model.forward` gives, for any number of tokens."""
        tokens, kept = _checked(tokens), cache is not None
        if not kept and (model.training or model.backend.target is None):
            return model.forward(*differentiable_pass(model, tokens))
        cache = model.make_cache() if cache is None else cache
        self._check(model, cache, tokens.shape[0])
        size, chunks = max(1, CHUNK // tokens.shape[0]), []
        for start in range(0, tokens.shape[1], size):
            part = tokens if tokens.shape[1] <= size else tokens[:, start : start + size]
            early = kept and self._may_stop_early(model, part, cache)
            self._catch_up(model, cache, early)
            chunks.append(self._chunk(model, part, cache, early))
        if len(chunks) == 1:
            return chunks[0]
        logits, features = (mx.concatenate(list(part), 1) for part in zip(*chunks, strict=True))
        return logits, features

    def catch_up(self, model: Model, cache: list[LayerCache]) -> mx.array | None:
        """As `Model.catch_up`."""
        self._check(model, cache, None)
        return self._catch_up(model, cache, early=False)

    def _chunk(
        self, model: Model, tokens: mx.array, cache: list[LayerCache], early: bool
    ) -> Outputs:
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
        digest, inputs = model.backend.alterations, model.inputs(tokens, before)
        after = [h.fed(tokens, row, lengths[row], digest) for row, h in enumerate(before)]
        flow = Flow(cache, work)
        if model.backend.compiles and decoding and not early:
            # Nobody can ask for the next step while one that checks drafts, or that needs its
            # tokens on the host, is running. So those start before they are whole.
            start = flow.start if count > 1 or inputs else None
            logits, features = self._compiled.run(model, tokens, lengths, work, dict(inputs), start)
        else:
            step = Step.at(model.backend, tokens, offsets, lengths)
            step.marks = [mark for mark in marks if lengths[mark.row] - mark.tokens > RING_SLACK]
            step.inputs = inputs
            if tokens.size >= PACED_FROM:
                step.built = flow.pace
            if early:
                (logits, features), after[0] = self._stop_early(model, step, work, after[0])
            else:
                logits, features = model.forward(step, work)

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

    def _catch_up(self, model: Model, cache: list[LayerCache], early: bool) -> mx.array | None:
        """Mend the sequences that are behind, each alone, so that the others cost nothing."""
        behind = [self._is_behind(model, history, early) for history in cache[0].histories]
        if not any(behind):
            return None
        check_snapshots(cache)
        alone = len(behind) == 1
        rows = [fork(cache) if alone else [e.extract(n) for e in cache] for n in range(len(behind))]
        rows[0][0].unpadded = None
        with model.backend.replaying():
            found = [self._mend(model, row) for row, due in zip(rows, behind, strict=True) if due]
        merged = rows[0] if alone else [LayerCache.merge(each) for each in zip(*rows, strict=True)]
        merged[0].unpadded = cache[0].unpadded
        commit(cache, merged)
        return found[0] if alone else None

    def _read_again(
        self, model: Model, row: list[LayerCache], history: History, start: int, early: bool
    ) -> None:
        tokens = _to_read_again(model, history, start)
        for at in range(0, len(tokens), _CATCH_UP):
            self._chunk(model, mx.array(tokens[None, at : at + _CATCH_UP]), row, early)
            mx.eval([entry.state for entry in row])

    # V4.1's driver replaces the next four.

    def _is_behind(self, model: Model, history: History, early: bool) -> bool:
        return history.stale

    def _mend(self, model: Model, row: list[LayerCache]) -> mx.array | None:
        (history,) = row[0].histories
        start = history.last_snapshot(history.length)
        snapshots.restore(row, start)
        self._read_again(model, row, history, start, early=False)
        return None

    def _may_stop_early(self, model: Model, tokens: mx.array, cache: list[LayerCache]) -> bool:
        return False

    def _stop_early(
        self, model: Model, step: Step, work: list[LayerCache], after: History
    ) -> tuple[Outputs, History]:
        return model.forward(step, work), after

    def _check(self, model: Model, cache: Any, batch: int | None) -> None:
        """Refuse a cache that does not suit the model or the call."""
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
            if held and batch and len(held) != batch:
                raise Error(
                    f"The cache holds {len(held)} sequences, but the call has {batch}. "
                    "Keep the batch size, or start from model.make_cache()."
                )
        if any(history.images for history in histories) and "vision" not in model:
            raise Error("This model has no vision tower, so it cannot read images. V4.1 has one.")


def differentiable_pass(model: Model, tokens: mx.array) -> tuple[Step, list[LayerCache]]:
    """The arguments of `model.forward` for whole sequences on the reference ops.

    Kernels have no gradients, and neither do packed rows.
    """
    batch, count = tokens.shape
    cache = [LayerCache(model.layout(layer).differentiable()) for layer in model.layers]
    for entry in cache:
        entry.reserve(batch, count, growth=4 * KEY_BLOCK)
    step = Step.at(model.backend.without_kernels(), tokens, [0] * batch, [count] * batch)
    step.inputs = model.inputs(tokens, (History(),) * batch)
    return step, cache


def _checked(tokens: Any) -> mx.array:
    tokens = tokens if isinstance(tokens, mx.array) else mx.array(tokens)
    if tokens.ndim != 2 or not tokens.size or not mx.issubdtype(tokens.dtype, mx.integer):
        raise Error(
            f"The model takes integer token ids of shape [batch, tokens], not {tokens.dtype} of "
            f"shape {list(tokens.shape)}. For one prompt, pass mx.array([tokenizer.encode(text)])."
        )
    return tokens.astype(mx.int32)


def _to_read_again(model: Model, history: History, start: int) -> np.ndarray:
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
