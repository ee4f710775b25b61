"""Temperature, top-p, top-k and min-p sampling that a seed makes repeatable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

import mlx.core as mx
import xxhash

from ..errors import Error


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

    @classmethod
    def seeded(
        cls,
        temp: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> Sampler:
        """Without a seed, one that samples draws its seed from `mx.random`."""
        sampler = cls(temp, top_p, top_k, min_p, 0 if seed is None else seed)
        if seed is None and temp:
            return replace(sampler, seed=int(mx.random.randint(0, 2**31 - 1)))
        return sampler

    def pick(self, logits: mx.array, position: int) -> mx.array:
        """`[1, n, vocabulary]` -> int32 `[1, n]`: the tokens at `position` and after it."""
        return _sample([(self, position)], logits)

    def filtered(self, logits: mx.array) -> mx.array:
        """With -inf for the tokens that `top_p`, `top_k` or `min_p` rule out."""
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


def sample_together(samplers: Sequence[tuple[Sampler, int]], logits: mx.array) -> mx.array:
    """`Sampler.pick` for each row and its position. The samplers differ only in their seeds."""
    first, position = samplers[0]
    return first.pick(logits, position) if len(samplers) == 1 else _sample(samplers, logits)


def _sample(samplers: Sequence[tuple[Sampler, int]], logits: mx.array) -> mx.array:
    settings, (_, count, size) = samplers[0][0], logits.shape
    if settings.temp:
        keys = [
            mx.random.key(xxhash.xxh3_64_intdigest(b"%d %d" % (sampler.seed, position + n)))
            for sampler, position in samplers
            for n in range(count)
        ]
        noise = mx.vmap(lambda key: mx.random.gumbel((size,), key=key))(mx.stack(keys))
        # Dividing the logits by a tiny temperature would overflow.
        logits = settings.filtered(logits) + float(settings.temp) * noise.reshape(logits.shape)
    return mx.argmax(logits, axis=-1).astype(mx.int32)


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
