"""What MTP and DSpark have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import mlx.core as mx

from ..cache import LayerCache, Step
from ..config import Config, LayerPlan, Rope
from .base import Model

Pick = Callable[[mx.array, int], mx.array]
"""Logits `[1, 1, vocabulary]` and their slot in the draft -> a token `[1, 1]`."""


class Draft(NamedTuple):
    tokens: mx.array
    """`[1, slots]`."""
    logits: mx.array
    confidence: mx.array | None = None
    """`[1, slots]`: the higher, the likelier that a token is right if those before it are."""


class Drafter(Protocol):
    hidden_layers: tuple[int, ...]
    """The layers whose hidden states it needs beside the last one's."""

    def make_cache(self, model: Model) -> list[LayerCache]:
        """Empty sliding windows."""

    def draft(
        self, model: Model, hidden: mx.array, step: Step, cache: list[LayerCache], pick: Pick
    ) -> Draft:
        """Read the main model's hidden states into `cache`, and guess what follows `step.tokens`.

        Each of those is the token that comes after the position of its hidden state.
        """


def draft_plan(config: Config) -> LayerPlan:
    """A drafter's layers have only a window, and route by score."""
    return LayerPlan(0, Rope(config.rope_theta), hashed=False)
