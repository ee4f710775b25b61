"""The prefix cache's sequences in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..ops.cursor import RING_SLACK
from .sequence import CachedSequence, PrefixKey

KEPT = 4
KEPT_BYTES = 2 * 10**9


@dataclass(eq=False)
class _Held:
    sequence: CachedSequence
    prefix_key: PrefixKey
    used: int


class MemoryCache:
    """Sequences here are never changed: whoever goes on from one takes a copy."""

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._clock = 0

    def fork(self) -> MemoryCache:
        other = MemoryCache()
        other._held, other._clock = [replace(held) for held in self._held], self._clock
        return other

    def add(self, sequence: CachedSequence) -> None:
        if sequence.length:
            self._held.append(_Held(sequence, sequence.prefix_key(), self._clock))

    def best(self, tokens: np.ndarray, salt: str) -> tuple[CachedSequence | None, int]:
        """The sequence that saves reading the most of `tokens`, and how many that is."""
        self._clock += 1
        reaches = [(h.prefix_key.reach(tokens, salt), n) for n, h in enumerate(self._held)]
        reach, index = max(reaches, default=(0, 0))
        if not reach:
            return None, 0
        return self._held[index].sequence, reach

    def make_room(self, current: CachedSequence) -> None:
        """Let go of what `current` goes on from, and then of what is over the limits."""
        prefix_key = current.prefix_key()
        # While two sequences share buffers, the one that goes on has to copy them.
        self._held = [held for held in self._held if _lost(held, [prefix_key]) > RING_SLACK]
        while len(self._held) > KEPT or sum(h.sequence.nbytes for h in self._held) > KEPT_BYTES:
            self._held.remove(min(self._held, key=lambda held: self._worth(held, prefix_key)))

    def _worth(self, held: _Held, current: PrefixKey) -> float:
        """Plain LRU would let one agent's abandoned branches push out other conversations."""
        others = [current, *(other.prefix_key for other in self._held if other is not held)]
        return _lost(held, others) / (self._clock - held.used + 1)


def _lost(held: _Held, others: list[PrefixKey]) -> int:
    """How many of its tokens none of the others has."""
    tokens, salt = held.prefix_key.tokens, held.prefix_key.salts[-1][1]
    shared = max(other.shared(tokens, salt) for other in others)
    # A short sequence is not as good as kept just because there is little of it.
    return len(tokens) - shared if shared else len(tokens) + RING_SLACK
