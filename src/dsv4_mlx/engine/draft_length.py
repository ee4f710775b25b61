"""Adaptive draft length: how many drafts are worth verifying, and when to pause drafting.

It goes by counts and never by the clock, so that a run can be repeated exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from ..backend.tuning import Tuning
from ..runner.runner import DECODE_TOKENS

MAX_DRAFTS = DECODE_TOKENS - 1
"""With more, verifying them would no longer be a decode step."""

_CREDIT = 3.0
"""Plain steps that drafting may lose before a pause, and the most gain that is remembered."""
_FIRST_PAUSE, _LONGEST_PAUSE = 16, 512
_MEMORY = 0.9
_SURE = 4
"""Confidences are logits. Beyond this, they count as the same."""


class DraftLength:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._chances: dict[int, float] = {}
        """For each level of confidence, how often such a draft has lately been right."""
        self._balance, self._pause = 0.0, _FIRST_PAUSE

    def worth(self, confidence: Sequence[float]) -> int:
        """How many of the drafts give the most tokens for the time; at least one."""
        chances = accumulate(map(self._chance, confidence[:MAX_DRAFTS]), mul)
        rates = [(1 + right) / self._cost(n) for n, right in enumerate(accumulate(chances), 1)]
        return 1 + rates.index(max(rates))

    def learn(self, confidence: Sequence[float], right: Sequence[bool]) -> None:
        """Drafts after the first wrong one say nothing."""
        for each, was_right in zip(confidence, right, strict=False):
            self._chances[_level(each)] = _MEMORY * self._chance(each) + (1 - _MEMORY) * was_right
            if not was_right:
                break

    def pause_after(self, drafted: int, accepted: int) -> int:
        """How many tokens to decode plainly after such a round; mostly none."""
        self._balance += 1 + accepted - self._cost(drafted)
        if self._balance >= _CREDIT:
            self._balance, self._pause = _CREDIT, _FIRST_PAUSE
        if self._balance > -_CREDIT:
            return 0
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        self._balance = -_CREDIT / 2
        return pause

    def _cost(self, drafts: int) -> float:
        """Of a round, in plain decode steps."""
        return self._tuning.draft_round_cost + self._tuning.draft_token_cost * drafts

    def _chance(self, confidence: float) -> float:
        level = _level(confidence)
        return self._chances.get(level, 1 / (1 + math.exp(-level)))


def _level(confidence: float) -> int:
    return -_SURE if math.isnan(confidence) else round(max(-_SURE, min(confidence, _SURE)))
