"""From logits to tokens: each reply's processors, constraint and sampler, over a whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from ..errors import Error
from .constraint import Constraint
from .logprobs import MAX_TOP, Logprob, Scores
from .sampler import Sampler, require_number, sample_together

Processor = Callable[[mx.array, mx.array], mx.array]
"""As in mlx-lm: the prompt and reply so far `[tokens]`, and logits `[1, vocabulary]` -> logits."""
CustomSampler = Callable[[mx.array], mx.array]
"""As in mlx-lm: log probabilities `[1, vocabulary]` -> a token `[1]`."""


class BadLogits(Error):
    """The model's output shows that its computation went wrong."""


class Picker:
    """How one reply's tokens are chosen. It is told of each token that joins the reply."""

    def __init__(
        self,
        prompt: np.ndarray,
        sampler: Sampler,
        custom: CustomSampler | None = None,
        processors: Sequence[Processor] = (),
        constraint: Constraint | None = None,
        logprobs: int | None = None,
    ) -> None:
        if custom is not None and not callable(custom):
            raise Error(f"sampler is {custom!r:.40}. Pass a function, such as mlx-lm's samplers.")
        if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
            raise Error(
                f"logits_processors is {processors!r:.60}. "
                "Pass a list of functions of (tokens, logits)."
            )
        if logprobs is not None:
            require_number("logprobs", logprobs, most=MAX_TOP, whole=True)
        self.sampler, self.custom, self.logprobs = sampler, custom, logprobs
        self._processors, self._constraint = list(processors), constraint
        self.position = len(prompt)
        """Of the next token."""
        self._tokens = prompt
        """The prompt and the reply so far. Kept up only for processors."""

    @property
    def stepwise(self) -> bool:
        """Whether a token can be picked only once the one before is known.

        The caller's functions may keep state, so they never see a position after a rejected draft.
        """
        constrained = self._constraint is not None and self._constraint.active
        return bool(self._processors) or self.custom is not None or constrained

    def accept(self, token: int) -> None:
        self.position += 1
        if self._processors:
            self._tokens = np.append(self._tokens, np.int32(token))
        if self._constraint:
            self._constraint.accept(token)

    def adjust(self, logits: mx.array) -> mx.array:
        """`[1, vocabulary]` -> the same, after the processors and then the constraint."""
        shape, tokens = logits.shape, mx.array(self._tokens) if self._processors else None
        for processor in self._processors:
            logits = processor(cast(mx.array, tokens), logits)
            if not isinstance(logits, mx.array) or logits.shape != shape:
                raise Error(
                    f"A logits processor returned {getattr(logits, 'shape', logits)!r:.60}. "
                    f"It must return an MLX array of shape {shape}."
                )
        logits = logits.astype(mx.float32)
        return self._constraint.apply(logits) if self._constraint else logits

    def sample_custom(self, logits: mx.array) -> mx.array:
        """`[1, vocabulary]` -> int32 `[1, 1]`."""
        assert self.custom is not None
        token = self.custom(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        if not (
            isinstance(token, mx.array)
            and token.size == 1
            and mx.issubdtype(token.dtype, mx.integer)
        ):
            raise Error(f"sampler returned {token!r:.60}. It must return an MLX array of one id.")
        return token.astype(mx.int32).reshape(1, 1)


class Picks(NamedTuple):
    """Tokens that the GPU may still be computing."""

    tokens: mx.array
    """int32 `[rows, n]`."""
    magnitudes: mx.array
    """`[rows, n]`, from `magnitudes_of`."""
    scores: dict[int, Scores]
    """For the rows that want log probabilities."""
    errors: dict[int, Exception]
    """For the rows whose processors, constraint or sampler raised."""
    peaks: dict[int, mx.array]
    """For the stepwise rows, the largest logit that was left to choose from."""
    vocabulary: int

    def read(self, row: int) -> tuple[list[int], list[Logprob]]:
        """Wait for that row. This queues no op, which would wait behind the next step."""
        if row in self.errors:
            raise self.errors[row]
        require_sound(cast(Any, self.magnitudes.tolist())[row])
        if row in self.peaks and not self.peaks[row].item() > -math.inf:  # type: ignore[operator]
            raise Error(
                "The logits processors gave NaN, or they and the schema ruled out every token. "
                "Leave at least one token with a finite logit."
            )
        tokens = cast(Any, self.tokens.tolist())[row]
        if not 0 <= tokens[0] < self.vocabulary:
            raise Error(
                f"sampler returned {tokens[0]}. It must return an id from 0 to "
                f"{self.vocabulary - 1}."
            )
        return tokens, self.scores[row].read(tokens) if row in self.scores else []


def pick(pickers: Sequence[Picker], logits: mx.array) -> Picks:
    """Start picking each row's next tokens from `logits: [rows, n, vocabulary]`.

    If any of the pickers is stepwise, n is 1. A row that fails does not stop the others.
    """
    errors: dict[int, Exception] = {}
    adjusted: dict[int, mx.array] = {}
    picked: list[tuple[list[int], mx.array]] = []
    groups: dict[Sampler, list[int]] = {}
    for row, picker in enumerate(pickers):
        try:
            if picker.stepwise:
                adjusted[row] = picker.adjust(logits[row])
            if picker.custom:
                picked.append(([row], picker.sample_custom(adjusted[row])))
                continue
        except Exception as error:
            errors[row] = error
        groups.setdefault(replace(picker.sampler, seed=0), []).append(row)
    # Rows with the same settings share their launches, which are what a decode step waits for.
    for rows in groups.values():
        own = logits
        if len(rows) < len(pickers) or adjusted:
            own = mx.stack([adjusted[row] if row in adjusted else logits[row] for row in rows])
        samplers = [(pickers[row].sampler, pickers[row].position) for row in rows]
        picked.append((rows, sample_together(samplers, own)))
    tokens = picked[0][1]
    if len(picked) > 1:
        by_row = {row: part[n] for rows, part in picked for n, row in enumerate(rows)}
        tokens = mx.stack([by_row[row] for row in range(len(pickers))])
    size = logits.shape[-1]
    scores = {
        row: Scores.of(logits[row], mx.clip(tokens[row], 0, size - 1), picker.logprobs)
        for row, picker in enumerate(pickers)
        if picker.logprobs is not None
    }
    magnitudes, peaks = magnitudes_of(logits), {row: own.max() for row, own in adjusted.items()}
    mx.async_eval(tokens, magnitudes, list(scores.values()), list(peaks.values()))
    return Picks(tokens, magnitudes, scores, errors, peaks, size)


def magnitudes_of(logits: mx.array) -> mx.array:
    """One number for each position, which is 0 or not finite if the pass went wrong."""
    return mx.abs(logits).sum(axis=-1)


def require_sound(magnitudes: Sequence[float]) -> None:
    if not all(0 < magnitude < math.inf for magnitude in magnitudes):
        raise BadLogits(
            "The model's logits are all zero or not finite. The GPU may have run out of memory, or "
            "the weights or the steering may be at fault. Close other programs and load the model "
            "again; if it recurs, please report the output of `dsv4 doctor`."
        )
