"""Log probabilities of tokens, from the model's own logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import mlx.core as mx

MAX_TOP = 20
"""The most alternatives that are reported for one token, as in OpenAI's API."""


@dataclass(frozen=True)
class Logprob:
    """One token's log probability, before any temperature, filter, processor or schema."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its position, best first, with theirs."""


class Scores(NamedTuple):
    """`Logprob`s that the GPU may still be computing."""

    chosen: mx.array
    top_tokens: mx.array
    top_values: mx.array

    @classmethod
    def of(cls, logits: mx.array, tokens: mx.array, top: int) -> Scores:
        """For `tokens: [n]` under `logits: [n, vocabulary]`, each with `top` alternatives."""
        values = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        chosen = mx.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]
        if not (top := min(top, logits.shape[-1])):
            return cls(chosen, values[:, :0], values[:, :0])
        best = mx.argpartition(-values, top - 1, axis=-1)[:, :top]
        return cls(chosen, best, mx.take_along_axis(values, best, axis=-1))

    def read(self, tokens: list[int]) -> list[Logprob]:
        chosen, ids, values = (cast(Any, array.tolist()) for array in self)
        tops = (
            sorted(zip(*pair, strict=True), key=_rank) for pair in zip(ids, values, strict=True)
        )
        return list(map(Logprob, tokens, chosen, map(dict, tops)))


def _rank(alternative: tuple[int, float]) -> tuple[float, int]:
    return -alternative[1], alternative[0]
