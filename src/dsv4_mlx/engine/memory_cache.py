"""The timelines that a session keeps in memory besides its current one."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..ops.cursor import RING_SLACK
from .sequence import CachedSequence, PrefixKey

KEPT = 4
KEPT_BYTES = 2 * 10**9


@dataclass(eq=False)
class _Held:
    timeline: CachedSequence
    outline: PrefixKey
    used: int


class MemoryCache:
    """Timelines here are never changed: whoever goes on from one takes a copy."""

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._clock = 0

    def fork(self) -> MemoryCache:
        other = MemoryCache()
        other._held, other._clock = [replace(held) for held in self._held], self._clock
        return other

    def add(self, timeline: CachedSequence) -> None:
        if timeline.length:
            self._held.append(_Held(timeline, timeline.outline(), self._clock))

    def best(self, tokens: np.ndarray, alterations: str) -> tuple[CachedSequence | None, int]:
        """The timeline that saves reading the most of `tokens`, and how many that is."""
        self._clock += 1
        reaches = [(h.outline.reach(tokens, alterations), n) for n, h in enumerate(self._held)]
        reach, index = max(reaches, default=(0, 0))
        if not reach:
            return None, 0
        return self._held[index].timeline, reach

    def make_room(self, current: CachedSequence) -> None:
        """Let go of what `current` goes on from, and then of what is over the limits."""
        outline = current.outline()
        # While two timelines share buffers, the one that goes on has to copy them.
        self._held = [held for held in self._held if _lost(held, [outline]) > RING_SLACK]
        while len(self._held) > KEPT or sum(h.timeline.nbytes for h in self._held) > KEPT_BYTES:
            self._held.remove(min(self._held, key=lambda held: self._worth(held, outline)))

    def _worth(self, held: _Held, current: PrefixKey) -> float:
        """Plain LRU would let one agent's abandoned branches push out other conversations."""
        others = [current, *(other.outline for other in self._held if other is not held)]
        return _lost(held, others) / (self._clock - held.used + 1)


def _lost(held: _Held, others: list[PrefixKey]) -> int:
    """How many of its tokens none of the others has."""
    tokens, alterations = held.outline.tokens, held.outline.alterations[-1][1]
    shared = max(other.shared(tokens, alterations) for other in others)
    # A short sequence is not as good as kept just because there is little of it.
    return len(tokens) - shared if shared else len(tokens) + RING_SLACK
