"""What one reply may say next: free reasoning, up to a budget, and then what a grammar allows."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import Error
from ..text.releases import DSML, END_THINK
from .draft_length import MOST_DRAFTS
from .grammar import Grammar


class Constraint:
    """
    Args:
        grammar: For the answer; None to leave it free.
        reasoning: Whether the reply starts inside its reasoning.
        budget: The number of tokens after which the reasoning is ended for the model.
    """

    def __init__(
        self, tokenizer: Any, grammar: Grammar | None, reasoning: bool, budget: int | None = None
    ) -> None:
        self._matcher = grammar.matcher() if grammar else None
        self._reasoning, self._left = reasoning, math.inf if budget is None else budget
        id_of = tokenizer.backend_tokenizer.token_to_id
        self._end_think, self._call = id_of(END_THINK), id_of(DSML)
        exits = [self._end_think, *tokenizer.eos_token_ids, self._call]
        self._exits = [token for token in exits if token is not None]
        """The tokens by which a reply can leave its reasoning, with `</think>` first."""

    @property
    def active(self) -> bool:
        """Whether `apply` may change the logits of any token in the next decode step."""
        return self._matcher is not None or (self._reasoning and self._left <= MOST_DRAFTS)

    def apply(self, logits: mx.array) -> mx.array:
        """`[1, vocabulary]` -> the same, with -inf for what may not come next."""
        if self._reasoning and self._left <= 0:
            return _only(np.arange(logits.shape[1]) == self._end_think, logits)
        if self._matcher is None:
            return logits
        if self._reasoning:
            # Ending the reply or calling a tool from here would bypass the grammar. So wherever the
            # model would do either, it ends its reasoning instead.
            exits, logits = mx.array(self._exits), mx.array(logits)
            best = logits[:, exits].max(axis=1, keepdims=True)
            logits[:, exits] = mx.where(exits == self._end_think, best, -math.inf)
            return logits
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_going()
        return _only(np.unpackbits(bits, count=logits.shape[1], bitorder="little") > 0, logits)

    def accept(self, token: int) -> None:
        if self._reasoning:
            self._left -= 1
            self._reasoning = token not in (self._end_think, self._call)
        elif self._matcher is not None:
            self._matcher.consume_token(token)
            self._require_going()

    def _require_going(self) -> None:
        if self._matcher is not None and self._matcher.is_error():
            raise Error(
                f"The reply cannot go on within its schema: {self._matcher.get_error():.200}. "
                "Simplify the schema, and let no sampler or processor rule out all that it allows."
            )


def _only(allowed: np.ndarray, logits: mx.array) -> mx.array:
    return mx.where(mx.array(allowed), logits, -math.inf)
