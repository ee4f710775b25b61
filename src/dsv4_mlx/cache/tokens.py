"""The token ids of one sequence, kept without ever waiting for the GPU in a decode step."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import numpy as np

_HELD = 64
"""How many calls' ids stay in their MLX arrays before most of them move to the host."""
_IN_FLIGHT = 8
"""The ids of this many latest calls may not have been computed yet."""


class Tokens(NamedTuple):
    """Immutable, so that forks share it."""

    host: np.ndarray = np.zeros(0, np.int32)
    recent: tuple[tuple[mx.array, int, int], ...] = ()
    """What follows `host`: a call's `[batch, tokens]`, our row in it, and how many are ours."""

    def plus(self, tokens: mx.array, row: int, count: int) -> Tokens:
        host, recent = self
        if len(recent) >= _HELD:
            host, recent = Tokens(host, recent[:-_IN_FLIGHT]).read(), recent[-_IN_FLIGHT:]
        return Tokens(host, (*recent, (tokens, row, count)))

    def minus(self, count: int) -> Tokens:
        host, recent = self
        while count and recent:
            tokens, row, held = recent[-1]
            if held > count:
                return Tokens(host, (*recent[:-1], (tokens, row, held - count)))
            recent, count = recent[:-1], count - held
        return Tokens(host[: len(host) - count], recent)

    def last(self, count: int) -> np.ndarray:
        """The latest `count` ids, with -1 for those before the start."""
        parts: list[np.ndarray] = []
        for tokens, row, held in reversed(self.recent):
            if sum(map(len, parts)) >= count:
                break
            parts.insert(0, np.asarray(tokens)[row, :held])
        ids = np.concatenate(
            [np.full(count, -1, np.int32), self.host[-count or len(self.host) :], *parts]
        )
        return ids[len(ids) - count :]

    def read(self) -> np.ndarray:
        parts = [np.asarray(tokens)[row, :count] for tokens, row, count in self.recent]
        return np.concatenate([self.host, *parts])
