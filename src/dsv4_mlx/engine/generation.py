"""One reply under way, from the first token of its prompt to its last piece."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ..cache.images import keyed
from ..cache.sequence import recomputed_by_trim, set_images
from ..models import Model
from ..models.drafter import Drafter
from ..streaming.slots import Counters, reads_of
from .logprobs import Logprob, Scores
from .picker import Picker, magnitudes_of, require_sound
from .prompts import Encoded
from .reply import Piece, Reply
from .sequence import CachedSequence, hidden_kept
from .stats import Stats

_SCORED_CHUNK = 256
"""Tokens in one pass when the prompt is scored. Each has logits over the whole vocabulary."""


class Generation:
    """Its owner has it read its prompt, hands it to a `DecodeLoop`, and takes its `pieces`.

    Args:
        score_prompt: Whether to give the prompt's log probabilities too. A cache holds no logits,
            so such a prompt is read from its start.
    """

    sequence: CachedSequence

    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        prompt: Encoded,
        picker: Picker,
        reply: Reply,
        score_prompt: bool = False,
    ) -> None:
        self._model, self._drafter, self._prompt = model, drafter, prompt
        self.picker, self.reply = picker, reply
        self.tokens: list[int] = prompt.tokens.tolist()
        """The prompt, and the reply so far."""
        self.longest = len(self.tokens) + reply.left
        """The most tokens that it can come to."""
        self.prefix = keyed(*prompt)[: 0 if score_prompt else -1]
        """What may come from a cache. The last token's logits are needed, so it is always read."""
        self.prompt_logprobs: list[Logprob] | None = [] if score_prompt else None
        """Of each prompt token but the first."""
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self.finished = False
        """Whether its last piece has been made, or it has failed."""
        self.stats = Stats(len(self.tokens))
        self._started = self._first_piece = self._latest_piece = 0.0
        self._first_count, self._earlier_reads = 0, Counters()

    @property
    def unread(self) -> int:
        """The tokens that `read_prompt` has yet to read. The first decode step reads one more."""
        return len(self._prompt.tokens) - 1 - self.sequence.length

    @property
    def seconds(self) -> tuple[float, float]:
        """From its start to its first piece, and from there to its latest."""
        return max(self._first_piece - self._started, 0.0), self._latest_piece - self._first_piece

    def start_from(self, sequence: CachedSequence) -> None:
        """Go on from a sequence that has read some of `prefix`."""
        sequence.hidden_layers = self._drafter.hidden_layers if self._drafter else ()
        set_images(sequence.cache, self._prompt.images)
        had = self.sequence.length if self._started else 0
        self.sequence = sequence
        self.stats.cached_tokens += max(
            sequence.length - recomputed_by_trim(sequence.cache, 0) - had, 0
        )
        if not self._started:
            self._started, self._earlier_reads = time.perf_counter(), reads_of(self._model)
            self._model.prefetch(self._prompt.tokens[sequence.length :])

    def read_prompt(self, count: int) -> None:
        """Read up to `count` more of its tokens, and wait for the GPU."""
        model, start, count = self._model, self.sequence.length, min(count, self.unread)
        if self.prompt_logprobs is None:
            near_end = self.unread - count < hidden_kept(model)
            tokens = self._prompt.tokens[start : start + count]
            self.sequence.prefill(model, tokens, self._drafter is not None and near_end)
        else:
            for at in range(start, start + count, _SCORED_CHUNK):
                self.prompt_logprobs += self._score(at, min(at + _SCORED_CHUNK, start + count))
        mx.clear_cache()

    def finish_prompt(self) -> None:
        """Once nothing is `unread`: get ready to decode, or end here if no reply is wanted."""
        self.sequence.catch_up(self._model, self._drafter is not None)
        self.sequence.checkpoint_prompt()
        if not self.reply.left:
            self._emit(Piece("", [], "length"))

    def add(self, tokens: Sequence[int], logprobs: list[Logprob]) -> None:
        """Extend the reply with `tokens`, or with those of them that come before its end."""
        piece = self.reply.add(tokens)
        self.tokens += piece.tokens
        self._emit(replace(piece, logprobs=logprobs[: len(piece.tokens)]) if logprobs else piece)

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True

    def align(self, sequence: CachedSequence) -> None:
        """Bring its sequence, or a copy, to exactly `tokens`, after some decoding.

        It may be ahead, by drafts or by a step that was launched early, or one token behind.
        """
        sequence.drop(sequence.length - len(self.tokens))
        if unread := self.tokens[sequence.length :]:
            sequence.prefill(self._model, np.array(unread), self._drafter is not None)

    def _score(self, start: int, stop: int) -> list[Logprob]:
        tokens = self._prompt.tokens
        logits = self.sequence.read(self._model, tokens[start:stop], self._drafter is not None)[0]
        following = tokens[start + 1 : stop + 1]
        scores = Scores.of(logits, mx.array(following), self.picker.logprobs or 0)
        magnitudes = magnitudes_of(logits)
        mx.eval(scores, magnitudes)
        self.sequence.wait()
        require_sound(cast(Any, magnitudes.tolist()))
        return scores.read(following.tolist())

    def _emit(self, piece: Piece) -> None:
        stats, now = self.stats, time.perf_counter()
        stats.generated_tokens += len(piece.tokens)
        stats.count_reads(reads_of(self._model) - self._earlier_reads)
        if self._first_piece:
            later = stats.generated_tokens - self._first_count
            stats.decode_tps = later / (now - self._first_piece)
        else:
            self._first_piece, self._first_count = now, stats.generated_tokens
            stats.prefill_tps = (stats.prompt_tokens - stats.cached_tokens) / (now - self._started)
        self._latest_piece, self.finished = now, piece.finish_reason is not None
        self.pieces.append(piece)
