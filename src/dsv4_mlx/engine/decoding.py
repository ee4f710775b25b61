"""The decode loop, for `Session`'s one reply and for the server's many alike.

A plain step is pipelined: the host launches it on tokens that the GPU is still picking, and only
then waits for those. A speculative step verifies drafts in one pass. There the model picks each
token just as it would alone, and a draft is accepted if it is that token, so a drafter changes how
many tokens a pass gives, and never which.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from ..models import Model
from ..models.drafter import Drafter
from ..runner.runner import DECODE_TOKENS
from .batch import SPARE_BYTES, Batch
from .context_drafts import ContextSpeculator
from .generation import Generation
from .logprobs import Logprob
from .picker import Picks, pick
from .sequence import CachedSequence
from .speculative import Speculator

_CLEAR_EVERY = 256
"""Steps between returns of MLX's spare buffers to the system."""

Speculators = Sequence[Speculator | ContextSpeculator]


class DecodeLoop:
    """Generations join and leave between steps. One that finishes or fails leaves by itself.

    With picks in flight, each sequence has read all of its generation's tokens. With none, it has
    read all but the last.

    Args:
        most, spare_bytes: As for `Batch`.
        lookup: Whether a lone generation may also draft from its context.
    """

    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        most: int = 1,
        spare_bytes: float = SPARE_BYTES,
        *,
        lookup: bool = False,
    ) -> None:
        self._model, self._drafter, self._lookup = model, drafter, lookup
        self._batch = Batch(model, most, spare_bytes)
        self.generations: list[Generation] = []
        """In the order of the batch's rows."""
        self._speculators: dict[Generation, Speculator] = {}
        self._lookups: dict[Generation, ContextSpeculator] = {}
        self._in_flight: Picks | None = None
        self._steps = 0

    def join(self, generation: Generation) -> None:
        """Add one that has finished its prompt, unless it wanted no reply."""
        if generation.finished:
            return
        self._drain()
        self._batch.join(generation.sequence)
        self.generations.append(generation)
        if self._drafter:
            self._speculators[generation] = Speculator(self._model, self._drafter, generation)
        if self._lookup:
            self._lookups[generation] = ContextSpeculator(self._model, generation)

    def cancel(self, generation: Generation) -> None:
        """End its reply here. It gets its cache back."""
        generation.finished = True
        self._drain()

    def copy_of(self, generation: Generation) -> CachedSequence:
        """Its sequence as it stands, for another prompt to start from."""
        return self._batch.copy_of(self.generations.index(generation))

    def step(self) -> None:
        """Make at most one piece for each generation."""
        if not (speculators := self._next_speculators()):
            self._plain_step()
        elif self._in_flight:
            self._drain()
        else:
            self._speculative_step(speculators)
        self._steps += 1
        if self._steps % _CLEAR_EVERY == 1:
            mx.clear_cache()

    def _next_speculators(self) -> Speculators:
        """One for each row, or none if the next step should be a plain one."""
        rows = len(self.generations)
        heads = [self._speculators[each] for each in self.generations if self._drafter]
        if self._lookup and rows == 1:
            lookup = self._lookups[self.generations[0]]
            if lookup.beats(heads[0].rate if heads else 1):
                return [lookup]
        # A head's drafts must fit in one decode step's tokens, over the whole batch.
        willing = sum(not head.paused for head in heads)
        return heads if 2 * rows <= DECODE_TOKENS and 2 * willing >= rows else []

    def _plain_step(self) -> None:
        before, picks = list(self.generations), self._in_flight
        # The model looks at ids that are not lazy, which would wait for the step that is running.
        tokens = mx.stop_gradient(picks.tokens) if picks else self._last_tokens()
        logits = self._batch.read(tokens, keep_hidden=self._drafter is not None)
        # Launched before the wait, so that the GPU runs while the host computes a schema's mask.
        mx.async_eval(logits)
        self._drain()
        if not self.generations:
            return
        if len(self.generations) < len(before):
            logits = logits[mx.array([before.index(each) for each in self.generations])]
        self._in_flight = pick([each.picker for each in self.generations], logits)

    def _drain(self) -> None:
        """Give the generations the tokens that are in flight, and let the finished ones go."""
        picks, self._in_flight = self._in_flight, None
        for row, generation in enumerate(self.generations):
            if picks and not generation.finished:
                try:
                    tokens, logprobs = picks.read(row)
                    generation.picker.accept(tokens[0])
                    generation.add(tokens, logprobs)
                except Exception as error:
                    generation.fail(error)
        for row in reversed(range(len(self.generations))):
            if self.generations[row].finished:
                self._batch.leave(row)
                self._speculators.pop(self.generations[row], None)
                self._lookups.pop(self.generations[row], None)
                self.generations[row] = self.generations[-1]
                self.generations.pop()

    def _speculative_step(self, speculators: Speculators) -> None:
        rows = len(self.generations)
        for speculator in speculators:
            speculator.draft()
        # Every row reads as many tokens, so one that wants fewer drafts is padded and trimmed.
        count = max(speculator.choose_count(rows) for speculator in speculators)
        block = self._last_tokens()
        if count:
            drafts = mx.concatenate([speculator.padded(count) for speculator in speculators])
            block = mx.concatenate([block, drafts], axis=1)
        logits = self._batch.read(block, keep_hidden=self._drafter is not None)
        runs, logprobs = self._verify(logits, speculators)
        self._batch.trim([count + 1 - len(run) for run in runs])
        for row, generation in enumerate(self.generations):
            if not generation.finished:
                generation.add(runs[row], logprobs[row])
                speculators[row].learn(runs[row], rows)
        self._drain()

    def _verify(
        self, logits: mx.array, speculators: Speculators
    ) -> tuple[list[list[int]], list[list[Logprob]]]:
        """Each row's accepted drafts and the token after them, and their log probabilities."""
        generations, (rows, count, _) = self.generations, logits.shape
        runs: list[list[int]] = [[] for _ in generations]
        logprobs: list[list[Logprob]] = [[] for _ in generations]
        stride = 1 if any(each.picker.stepwise for each in generations) else count
        agreeing = list(range(rows))
        for start in range(0, count, stride):
            some = logits[:, start : start + stride]
            some = some if len(agreeing) == rows else some[mx.array(agreeing)]
            picks = pick([generations[row].picker for row in agreeing], some)
            for index, row in enumerate(list(agreeing)):
                generation, run = generations[row], runs[row]
                try:
                    tokens, scores = picks.read(index)
                    logprobs[row] += scores
                    for token in tokens:
                        generation.picker.accept(token)
                        run.append(token)
                        if generation.reply.ends_with(run) or not speculators[row].foresaw(run):
                            agreeing.remove(row)
                            break
                except Exception as error:
                    generation.fail(error)
                    agreeing.remove(row)
            if not agreeing:
                break
        return runs, logprobs

    def _last_tokens(self) -> mx.array:
        return mx.array(cast(Any, [each.tokens[-1:] for each in self.generations]), mx.int32)
