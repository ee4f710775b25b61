"""Picks tokens from logits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, cast

import mlx.core as mx
import xxhash

from ..errors import Error


class BadLogits(Error):
    """The model's output shows that its computation went wrong."""


@dataclass(frozen=True)
class Sampler:
    """Gumbel-max sampling, with noise that depends only on the seed and the token's position.

    So a position gives the same token however it is reached: alone or in a block of drafts. A
    drafter that uses the same noise tends to pick that token too.

    As in mlx-lm, the filters see the probabilities before the temperature is applied.
    """

    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("temp", self.temp)
        require_number("top_p", self.top_p, most=1)
        require_number("top_k", self.top_k, whole=True)
        require_number("min_p", self.min_p, most=1)
        require_number("seed", self.seed, least=-math.inf, whole=True)

    def pick(self, logits: mx.array, position: int) -> mx.array:
        """`[1, n, vocabulary]` -> int32 `[1, n]`: the tokens at `position` and after it."""
        if self.temp:
            _, count, size = logits.shape
            keys = [
                xxhash.xxh3_64_intdigest(b"%d %d" % (self.seed, position + n)) for n in range(count)
            ]
            noise = mx.stack([mx.random.gumbel((size,), key=mx.random.key(key)) for key in keys])
            # Dividing the logits by a tiny temperature would overflow.
            logits = self._filtered(logits) + float(self.temp) * noise
        return mx.argmax(logits, axis=-1).astype(mx.int32)

    def _filtered(self, logits: mx.array) -> mx.array:
        # mlx-lm's filters compile anew for every value that a client sends.
        floors = []
        if self.min_p:
            floors.append(logits.max(axis=-1, keepdims=True) + math.log(self.min_p))
        by_mass, by_rank = 0 < self.top_p < 1, 0 < self.top_k < logits.shape[-1]
        if by_mass or by_rank:
            ranked = -mx.sort(-logits, axis=-1)
        if by_rank:
            floors.append(ranked[..., int(self.top_k) - 1, None])
        if by_mass:
            above = mx.cumsum(mx.softmax(ranked, axis=-1), axis=-1, inclusive=False)
            kept = mx.where(above <= float(self.top_p), ranked, math.inf)
            floors.append(kept.min(axis=-1, keepdims=True))
        for floor in floors:
            logits = mx.where(logits < floor, -math.inf, logits)
        return logits


def sizes_of(logits: mx.array) -> mx.array:
    """What `checked` needs to know about the logits, computed beside the tokens."""
    return mx.abs(logits).sum(axis=-1)


def checked(tokens: mx.array, sizes: mx.array) -> list[int]:
    """Wait for the tokens `[1, n]`. It queues no op, which would wait behind the next step."""
    (ids,), (totals,) = cast(Any, (tokens.tolist(), sizes.tolist()))
    if not all(0 < total < math.inf for total in totals):
        raise BadLogits(
            "The model's logits are all zero or not finite. The GPU may have run out of memory, or "
            "the weights or the steering may be at fault. Close other programs and load the model "
            "again; if it recurs, please report the output of `dsv4 doctor`."
        )
    return ids


def require_number(
    name: str, value: object, *, least: float = 0, most: float = math.inf, whole: bool = False
) -> None:
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number: float = value  # type: ignore[assignment]
        if least <= number <= most and (whole or number < 1e30):
            return
    noun = "a whole number" if whole else "a finite number"
    bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
    raise Error(f"{name} is {value!r:.40}. Pass {noun}{bounds if least > -math.inf else ''}.")
