"""Adaptive draft length: how many drafts are worth verifying, and when to pause drafting.

It goes by counts and never by the clock, so that a run can be repeated exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from ..backend.tuning import Tuning
from ..models import Model
from ..ops.cursor import RING_SLACK
from ..runner.runner import DECODE_TOKENS

MOST_DRAFTS = RING_SLACK - 1
"""So that the cache can take back a whole pass without recomputing."""
_CREDIT = 3.0
"""Plain steps that drafting may lose before a pause, and the most gain that is remembered."""
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 512
"""In tokens. Each pause is twice as long as the one before, until drafting pays again."""
_DECAY = 0.9
"""Of the moving averages: how often drafts are right, and what they gain."""
_SURE = 4
"""Confidences are logits. Beyond this, they count as the same."""
_STREAMED_TOKEN_COST = 0.6
"""In plain steps, since each draft has its own experts to read from disk. It is not measured, but
puts the point where one draft pays near the 80% acceptance that other engines report.
"""


class DraftLength:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._chances: dict[int, float] = {}
        """For each level of confidence, how often such a draft has lately been right."""
        self._balance, self._pause = 0.0, _FIRST_PAUSE
        """The plain steps that drafting has gained or lost, and the length of the next pause."""
        self.recent_rate = 1.0
        """The tokens that the latest rounds gave in a plain step's time."""

    @classmethod
    def of(cls, model: Model) -> DraftLength:
        tuning = model.backend.tuning
        if model.streaming:
            tuning = replace(tuning, draft_token_cost=_STREAMED_TOKEN_COST)
        return cls(tuning)

    def worth(self, confidence: Sequence[float], rows: int) -> int:
        """How many of the drafts give the most tokens for the time, in a batch of `rows`."""
        # With more than this in all, verifying them would no longer be a decode step.
        most = min(DECODE_TOKENS // rows - 1, len(confidence))
        return max(range(1, most + 1), key=lambda n: self.rate(confidence[:n], n, rows))

    def rate(self, confidence: Sequence[float], drafts: int, rows: int) -> float:
        """The tokens to expect in a plain step's time, if these are the drafts that can count."""
        return (1 + sum(accumulate(map(self._chance, confidence), mul))) / self._cost(drafts, rows)

    def best_rate(self, first: float, drafts: int) -> float:
        """An upper bound on `rate` for a lone sequence, from the first draft's confidence alone."""
        return (1 + self._chance(first) * drafts) / self._cost(drafts, 1)

    def learn(self, confidence: Sequence[float], right: Sequence[bool]) -> None:
        """Drafts after the first wrong one say nothing."""
        for each, was_right in zip(confidence, right, strict=False):
            self._chances[_level(each)] = _DECAY * self._chance(each) + (1 - _DECAY) * was_right
            if not was_right:
                break

    def pause_after(self, drafted: int, accepted: int, rows: int) -> int:
        """How many tokens to decode plainly after such a round; mostly none."""
        cost = self._cost(drafted, rows)
        self.recent_rate += (1 - _DECAY) * ((1 + accepted) / cost - self.recent_rate)
        self._balance += 1 + accepted - cost
        if self._balance >= _CREDIT:
            self._balance, self._pause = _CREDIT, _FIRST_PAUSE
        if self._balance > -_CREDIT:
            return 0
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self._balance = -_CREDIT / 2
        return pause

    def _cost(self, drafts: int, rows: int) -> float:
        """Of a round in which each row has so many drafts, in plain decode steps of that batch."""
        per_token = self._tuning.draft_token_cost
        per_row = self._tuning.draft_round_cost - 1 + per_token * drafts
        return 1 + rows * per_row / (1 + per_token * (rows - 1))

    def _chance(self, confidence: float) -> float:
        level = _level(confidence)
        return self._chances.get(level, 1 / (1 + math.exp(-level)))


def _level(confidence: float) -> int:
    return -_SURE if math.isnan(confidence) else round(max(-_SURE, min(confidence, _SURE)))
