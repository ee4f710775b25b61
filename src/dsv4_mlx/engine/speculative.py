"""One reply's drafts: what its drafter guesses, and how many of the guesses to verify."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from ..cache import LayerCache, Step
from ..models import Model
from ..models.drafter import Draft, Drafter
from .draft_length import DraftLength
from .generation import Generation


class Speculator:
    """In each round, call `draft`, then `choose_count`, and after the model's pass `learn`.

    The drafter's cache takes in only what the model has accepted, so it never rewinds.
    """

    def __init__(self, model: Model, drafter: Drafter, generation: Generation) -> None:
        self._model, self._drafter, self._generation = model, drafter, generation
        self._length = DraftLength.of(model)
        self._cache: list[LayerCache] = []
        self._origin = self._end = -1
        """The positions at which that cache starts and ends."""
        self._resume_at = 0
        """Drafting is paused until the generation has this many tokens."""
        self._draft: Draft | None = None
        self._confidence: list[float] = []
        self._count = 0
        """How many of this round's drafts are verified."""

    @property
    def paused(self) -> bool:
        return len(self._generation.tokens) < self._resume_at

    @property
    def rate(self) -> float:
        """The tokens that it has lately given in a plain step's time."""
        return 1.0 if self.paused else self._length.recent_rate

    def draft(self) -> None:
        """Start the GPU on this round's guesses, if there are to be any."""
        generation, model = self._generation, self._model
        self._draft, self._count = None, 0
        # Before the first pass there may be no hidden states, as after a restored snapshot.
        if self.paused or not generation.stats.generated_tokens or generation.reply.left < 2:
            return
        recent, tokens = generation.sequence.recent, generation.tokens
        start = max(self._end, recent.start, recent.end - model.config.sliding_window)
        if start > self._end:
            # A window sees only distances, so it can count positions from wherever it starts.
            self._cache, self._origin = self._drafter.make_cache(model), start
        following = mx.array([tokens[start + 1 :]], mx.int32)
        step = Step.at(model.backend, following, [start - self._origin], [recent.end - start])
        draft = self._draft = self._drafter.draft(
            model,
            recent.since(start),
            step,
            self._cache,
            lambda logits, slot: generation.picker.sampler.pick(logits, len(tokens) + slot),
        )
        self._end = recent.end
        mx.async_eval(draft.tokens, draft.confidence, [entry.arrays for entry in self._cache])

    def choose_count(self, rows: int) -> int:
        """How many of the drafts are worth verifying, in a batch of `rows`."""
        if (draft := self._draft) is not None:
            # With no confidences to wait for, the GPU drafts while the host builds the pass.
            known = draft.confidence
            self._confidence = [0.0] * draft.tokens.size if known is None else _row(known)
            worth = self._length.worth(self._confidence, rows)
            self._count = min(worth, self._generation.reply.left - 1)
        return self._count

    def padded(self, count: int) -> mx.array:
        """`[1, count]`: those drafts, and then zeros."""
        if self._draft is None:
            return mx.zeros((1, count), mx.int32)
        drafts = self._draft.tokens[:, : self._count]
        return (
            drafts if count == self._count else mx.pad(drafts, [(0, 0), (0, count - self._count)])
        )

    def foresaw(self, run: Sequence[int]) -> bool:
        """Whether the last of this round's tokens so far was also read, as a draft."""
        if self._draft is None or len(run) > self._count:
            return False
        return bool(_row(self._draft.tokens)[len(run) - 1] == run[-1])

    def learn(self, run: Sequence[int], rows: int) -> None:
        """`run` holds the accepted drafts and the token after them."""
        if self._draft is None:
            return
        generation, accepted = self._generation, len(run) - 1
        generation.stats.drafted += self._count
        generation.stats.accepted += accepted
        # The first draft that was not verified is judged too, or a low estimate would never rise.
        right = [a == b for a, b in zip(_row(self._draft.tokens), run, strict=False)]
        self._length.learn(self._confidence, right)
        pause = self._length.pause_after(self._count, accepted, rows)
        self._resume_at = len(generation.tokens) + pause


def _row(array: mx.array) -> list[Any]:
    return cast(Any, array.tolist())[0]
