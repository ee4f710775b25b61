"""Drafts from the context, or prompt lookup: the tokens that followed the latest ones before.

An agent mostly rewrites text that is in its prompt already, and there this needs no drafter.
"""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from ..models import Model
from ..runner.runner import DECODE_TOKENS
from .draft_length import MOST_DRAFTS, DraftLength
from .generation import Generation

_COUNTS = (DECODE_TOKENS - 1, MOST_DRAFTS)
"""The longest decode step, and the longest pass. Each other count would have to be traced."""
_LEAST_RATE = 1.5
"""Tokens in a plain step's time. The chances are rough, and a draft stops the pipeline of plain
steps, so a smaller promise gains nothing on ordinary text."""
_LONGEST_SEARCH = 64
"""A match of this many tokens is as good as any longer one."""
_REACH = 1 << 17
"""Only so many of the latest tokens are kept, so that a search stays quick."""


class Lookup:
    """The longest earlier match for the end of a sequence, and of those the latest."""

    def __init__(self) -> None:
        self._text = ""
        """A character for each token, since one `rfind` costs far less than numpy's calls do."""
        self.length = 0
        """Of the sequence."""
        self.matched = 0
        """How many of its last tokens the match has; 0 if fewer than two stood together before."""
        self._distance = 0
        """From the end of the match to the end of the sequence."""

    def following(self, count: int) -> list[int]:
        """What came after the match. Where that reaches the sequence's end, it repeats."""
        return [ord(self._text[n % self._distance - self._distance]) for n in range(count)]

    def extend(self, tokens: Sequence[int]) -> None:
        goes_on = self.matched and self.following(len(tokens)) == list(tokens)
        self._text = (self._text + "".join(map(chr, tokens[-_REACH:])))[-_REACH:]
        self.length += len(tokens)
        if goes_on:
            self.matched += len(tokens)
        else:
            self._search()

    def _search(self) -> None:
        text, end, self.matched = self._text, len(self._text) - 1, 0
        for matched in range(2, min(_LONGEST_SEARCH, len(text)) + 1):
            # A longer match cannot end later than a shorter one, so the text is read only once.
            if (start := text.rfind(text[-matched:], 0, end)) < 0:
                return
            end = start + matched
            self.matched, self._distance = matched, len(text) - end


class ContextSpeculator:
    """A `Speculator` for a reply that is decoding alone, for the rounds in which it `beats` others.

    Its guess at every token is judged, whether or not it was drafted. So it learns what a match of
    each length is worth in this reply without spending a pass.
    """

    def __init__(self, model: Model, generation: Generation) -> None:
        self._generation, self._context = generation, model.config.max_position_embeddings
        self._lookup, self._length = Lookup(), DraftLength.of(model)
        self._resume_at = self._count = 0
        self._drafts: list[int] = []

    def beats(self, rate: float) -> bool:
        """Whether its drafts should now give more than `rate` tokens in a plain step's time."""
        generation = self._generation
        # The first token is not kept waiting, neither for a longer pass nor for the first search.
        if not generation.stats.generated_tokens:
            return False
        self._catch_up()
        length, matched = self._lookup.length, self._lookup.matched
        if not matched or length < self._resume_at:
            return False
        least = max(rate, _LEAST_RATE)
        # Most matches in ordinary text end here, before every draft's chance is worked out.
        if all(self._length.best_rate(_confidence(matched), count) <= least for count in _COUNTS):
            return False
        useful = min(MOST_DRAFTS, generation.reply.left - 1)
        confidence = [_confidence(matched + ahead) for ahead in range(useful)]
        rates = {
            count: self._length.rate(confidence[:count], count, 1)
            for count in _COUNTS
            if length + count <= self._context
        }
        self._count = max(rates, key=rates.__getitem__, default=0)
        return rates.get(self._count, 0) > least

    def draft(self) -> None:
        self._drafts = self._lookup.following(self._count)

    def choose_count(self, rows: int) -> int:
        return self._count

    def padded(self, count: int) -> mx.array:
        return mx.array([self._drafts], mx.int32)

    def foresaw(self, run: Sequence[int]) -> bool:
        return len(run) <= self._count and self._drafts[len(run) - 1] == run[-1]

    def learn(self, run: Sequence[int], rows: int) -> None:
        generation, accepted = self._generation, len(run) - 1
        generation.stats.drafted += self._count
        generation.stats.accepted += accepted
        pause = self._length.pause_after(self._count, accepted, rows)
        self._resume_at = len(generation.tokens) + pause

    def _catch_up(self) -> None:
        lookup = self._lookup
        new = self._generation.tokens[lookup.length :]
        if not lookup.length or len(new) > MOST_DRAFTS + 1:
            # The prompt, or a stretch that was decoded in a batch: one search does for all of it.
            return lookup.extend(new)
        for token in new:
            if lookup.matched:
                self._length.learn([_confidence(lookup.matched)], [lookup.following(1) == [token]])
            lookup.extend([token])


def _confidence(matched: int) -> float:
    """A first guess at the logit that a match goes on: evens at 4 tokens, and 88% at 16."""
    return matched.bit_length() - 3
