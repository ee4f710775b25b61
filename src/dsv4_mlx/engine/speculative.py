"""Speculative decoding.

The model picks each token just as it would alone, and a draft is accepted if it is that token. So a
drafter changes how many tokens a pass gives, and never which.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, cast

import mlx.core as mx

from ..cache import LayerCache, Step
from ..models import Model
from ..models.drafter import Draft, Drafter
from .decoding import plain
from .draft_length import DraftLength
from .sampler import Sampler, checked, sizes_of
from .sequence import CachedSequence, RecentHidden
from .stats import Stats


def speculate(
    model: Model,
    sequence: CachedSequence,
    prompt: Sequence[int],
    sampler: Sampler,
    drafter: Drafter,
    limit: int,
    stats: Stats,
) -> Iterator[list[int]]:
    """Read the last token of `prompt`, and yield runs of the `limit` tokens that follow it."""
    tokens, end = list(prompt), len(prompt) + limit
    drafts, length = _DrafterCache(model, drafter), DraftLength(model.backend.tuning)
    run, pause = verify(model, sequence, tokens[-1], None, sampler), 0
    while True:
        # Here the sequence has read all but the last token of the run.
        tokens += run
        yield run
        if pause:
            for run in islice(plain(model, sequence, tokens[-1], sampler, keep_hidden=True), pause):
                tokens += run
                yield run
            sequence.drop(1)
        if end - len(tokens) < 2:
            run, pause = verify(model, sequence, tokens[-1], None, sampler), 0
            continue
        draft = drafts.draft(sequence.recent, tokens, sampler)
        # Without confidences there is nothing to wait for, and the GPU drafts while the host works.
        confidence = (
            [0.0] * draft.tokens.size if draft.confidence is None else _row(draft.confidence)
        )
        count = min(length.worth(confidence), end - len(tokens) - 1)
        picked = verify(model, sequence, tokens[-1], draft.tokens[:, :count], sampler)
        # The first draft that was not verified is judged too, or a low estimate would never rise.
        right = [a == b for a, b in zip(_row(draft.tokens), picked, strict=False)]
        accepted = [*right[:count], False].index(False)
        sequence.drop(count - accepted)
        stats.drafted, stats.accepted = stats.drafted + count, stats.accepted + accepted
        length.learn(confidence, right)
        run, pause = picked[: accepted + 1], length.pause_after(count, accepted)


def verify(
    model: Model, sequence: CachedSequence, token: int, drafts: mx.array | None, sampler: Sampler
) -> list[int]:
    """Read `token` and `drafts: [1, count]` in one pass, and pick the token after each."""
    block, position = mx.array([[token]], mx.int32), sequence.length + 1
    if drafts is not None and drafts.size:
        block = mx.concatenate([block, drafts], axis=1)
    logits = sequence.step(model, block, keep_hidden=True)
    picked = sampler.pick(logits, position), sizes_of(logits)
    mx.eval(picked)
    return checked(*picked)


class _DrafterCache:
    """It takes in only what the model has accepted, so it never rewinds."""

    def __init__(self, model: Model, drafter: Drafter) -> None:
        self._model, self._drafter = model, drafter
        self._cache: list[LayerCache] = []
        self._origin = self._end = -1

    def draft(self, recent: RecentHidden, tokens: list[int], sampler: Sampler) -> Draft:
        model = self._model
        start = max(self._end, recent.start, recent.end - model.config.sliding_window)
        if start > self._end:
            # A window sees only distances, so it can count positions from wherever it starts.
            self._cache, self._origin = self._drafter.make_cache(model), start
        following = mx.array([tokens[start + 1 :]], mx.int32)
        step = Step.at(model.backend, following, [start - self._origin], [recent.end - start])
        draft = self._drafter.draft(
            model,
            recent.since(start),
            step,
            self._cache,
            lambda logits, slot: sampler.pick(logits, len(tokens) + slot),
        )
        self._end = recent.end
        mx.async_eval(draft.tokens, draft.confidence, [entry.arrays for entry in self._cache])
        return draft


def _row(array: mx.array) -> list[Any]:
    return cast(Any, array.tolist())[0]
