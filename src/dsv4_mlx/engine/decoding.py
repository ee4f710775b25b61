"""The plain decode loop."""

from __future__ import annotations

from collections.abc import Iterator

import mlx.core as mx

from ..models import Model
from .sampler import Sampler, checked, sizes_of
from .sequence import CachedSequence


def plain(
    model: Model, sequence: CachedSequence, token: int, sampler: Sampler, keep_hidden: bool = False
) -> Iterator[list[int]]:
    """Read `token`, and yield the tokens that follow it one at a time.

    The host builds each step while the GPU runs the one before, so by the time a token is yielded
    the sequence has read it.
    """

    def step(tokens: mx.array) -> tuple[mx.array, mx.array]:
        logits = sequence.step(model, tokens, keep_hidden)
        result = sampler.pick(logits, sequence.length), sizes_of(logits)
        mx.async_eval(result)
        return result

    current = step(mx.array([[token]], mx.int32))
    while True:
        # The model looks at ids that are not lazy, which would wait for the step that is running.
        following = step(mx.stop_gradient(current[0]))
        yield checked(*current)
        current = following
