"""The prefix cache's sequences in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..ops.cursor import RING_SLACK
from .sequence import CachedSequence, PrefixKey

KEPT = 4
KEPT_BYTES = 2 * 10**9
"""The most sequences that are kept besides those in use, and the most that they take."""


@dataclass(eq=False)
class _Held:
    sequence: CachedSequence
    prefix_key: PrefixKey
    added: int
    """By `MemoryCache._clock`."""


class MemoryCache:
    """Sequences here are never changed: whoever goes on from one takes a copy."""

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._clock = 0
        """Counts look-ups."""
        self.extra = 0
        """How many sequences are kept beyond `KEPT`."""

    def clear(self) -> None:
        self._held = []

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
        self._held = [
            held for held in self._held if _unique_tokens(held, [prefix_key]) > RING_SLACK
        ]
        most = KEPT + self.extra
        while len(self._held) > most or sum(h.sequence.nbytes for h in self._held) > KEPT_BYTES:
            self._held.remove(min(self._held, key=lambda held: self._worth(held, prefix_key)))

    def _worth(self, held: _Held, current: PrefixKey) -> float:
        """The tokens that only it has, over its age.

        By age alone, one agent's abandoned branches would push out other conversations.
        """
        others = [current, *(other.prefix_key for other in self._held if other is not held)]
        return _unique_tokens(held, others) / (self._clock - held.added + 1)


def _unique_tokens(held: _Held, others: list[PrefixKey]) -> int:
    """How many of its tokens none of the others has."""
    tokens, salt = held.prefix_key.tokens, held.prefix_key.salts[-1][1]
    shared = max(other.shared(tokens, salt) for other in others)
    # One that shares nothing must not pass for a near copy of another just because it is short.
    return len(tokens) - shared if shared else len(tokens) + RING_SLACK
