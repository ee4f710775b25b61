"""`Session`: generation that reuses whatever it has read before."""

from __future__ import annotations

import atexit
import contextlib
import copy
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..checkpoint import drafters
from ..errors import Error
from ..models import Model
from ..models.drafter import Drafter
from ..progress import bar
from ..streaming.model import Streaming
from . import prompts
from .constraint import Constraint
from .decoding import DecodeLoop
from .generation import Generation
from .grammar import Grammar
from .logprobs import Logprob
from .picker import BadLogits, CustomSampler, Picker, Processor
from .prefix_cache import PathLike, PrefixCache
from .reply import Piece, Reply
from .sampler import Sampler, require_number
from .scheduler import Scheduler
from .sequence import CHUNK, CachedSequence
from .stats import Stats
from .warm_up import warm_up

CACHE_BYTES = 10 * 10**9

Progress = Callable[[int, int], object]

_open_streams: weakref.WeakKeyDictionary[Generator[Piece, None, None], int] = (
    weakref.WeakKeyDictionary()
)
"""Each with the thread that asked for it."""


@atexit.register
def _close_streams() -> None:
    """Store the caches of replies that were left unfinished, while Python can still do so."""
    for pieces, thread in list(_open_streams.items()):
        if thread == threading.get_ident():
            pieces.close()


class Session:
    """Generates from whole prompts, reading only the part that it has not read before.

    Use it from one thread at a time.

    Args:
        model, tokenizer: From `dsv4_mlx.load`. With no tokenizer, only token ids go in and out.
        cache_dir: A folder in which caches outlive the process. Processes can share one.
        cache_bytes: The most that the caches in that folder may take.
        draft: "auto" drafts from the context, and with the checkpoint's own head if it has one that
            fits. True insists on that head, and a path names another. "context" uses no head.
            False never drafts.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        cache_dir: PathLike | None = None,
        *,
        cache_bytes: int = CACHE_BYTES,
        draft: bool | PathLike = "auto",
    ) -> None:
        if not isinstance(model, Model):
            raise Error(
                f"A Session needs a DeepSeek V4 model, not a {type(model).__name__}. "
                "Use the one that dsv4_mlx.load returns."
            )
        if tokenizer is not None and not hasattr(tokenizer, "eos_token_ids"):
            raise Error(
                f"A Session's second argument is the tokenizer, not {tokenizer!r:.60}. "
                "Use the one that dsv4_mlx.load returns, or None for token ids alone."
            )
        require_number("cache_bytes", cache_bytes)
        self._prefixes = PrefixCache(model, cache_dir, cache_bytes)
        model.materialize()
        # No other thread could evaluate what this one left lazy.
        mx.eval(model.parameters())
        self.model, self.tokenizer, self.stats = model, tokenizer, Stats()
        self._sequence = self._prefixes.fetch(np.zeros(0, np.int32))
        self._running: Callable[[], Generator[Piece, None, None] | None] = lambda: None
        self._replying: Generation | None = None
        """Once its prompt is read and until it ends. The sequence may then be a little off."""
        self.logprobs: list[Logprob] = []
        """Of the latest reply's tokens, if they were asked for."""
        self._drafter = _drafter(model, draft)
        self._lookup = _looks_up(model, draft)

    @property
    def tokens(self) -> list[int]:
        """The latest prompt and its reply, as far as they got."""
        if self._replying:
            return list(self._replying.tokens)
        return self._sequence.history.tokens.read().tolist()

    def stream(
        self,
        prompt: prompts.Prompt,
        *,
        max_tokens: int | None = 256,
        temp: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        logits_processors: Sequence[Processor] | None = None,
        sampler: CustomSampler | None = None,
        logprobs: int | None = None,
        images: Sequence[Any] = (),
        progress: Progress | None = None,
        **chat: Any,
    ) -> Generator[Piece, None, None]:
        """Yield the reply in pieces. The last one has a `finish_reason`.

        Closing the generator cancels it, as does starting another. The work done is kept.

        Args:
            prompt: All of it: raw text, token ids, or a list of chat messages.
            max_tokens: None for as many as the context holds; 0 to read the prompt only.
            temp, top_p, top_k, min_p: As in mlx-lm. A `temp` of 0 is greedy.
            seed: Makes sampling repeatable. By default it is drawn from `mx.random`.
            stop: Strings that end the reply and are left out of its text.
            schema: A JSON schema that the answer must fit. Reasoning before it stays free.
            logits_processors: As in mlx-lm: functions of the tokens so far and the logits.
            sampler: As in mlx-lm: a function from log probabilities to a token. It takes the place
                of `temp`, the filters and `seed`.
            logprobs: Give each token's log probability, with this many alternatives, in each
                piece's `logprobs` and in the session's.
            images: For V4.1: paths, bytes or PIL images. They open the last message, or take the
                place of the image tokens in text or ids, or else follow the first token.
            progress: Called between chunks with how many of the prompt's new tokens have been read,
                and how many there are. It may raise to cancel. By default, a bar on stderr.
            **chat: Options of the chat format, for a list of messages.
        """
        if progress is not None and not callable(progress):
            raise Error(f"progress is {progress!r:.40}. Pass a function of (done, total).")
        encoded, constraint = self._encode(prompt, chat, images), None
        if max_tokens != 0:
            prompts.require_open_turn(prompt, chat)
        if schema is not None:
            if self.tokenizer is None:
                raise Error("A schema needs a tokenizer. Give the Session one.")
            reasoning = prompts.ends_in_reasoning(encoded.tokens, self.tokenizer)
            grammar = Grammar.of_schema(self.tokenizer, schema)
            constraint = Constraint(self.tokenizer, grammar, reasoning)
        settings = Sampler.seeded(temp, top_p, top_k, min_p, seed)
        processors = () if logits_processors is None else logits_processors
        picker = Picker(encoded.tokens, settings, sampler, processors, constraint, logprobs)
        generation = self._generation(encoded, picker, max_tokens, stop)
        self._cancel()
        pieces = self._run(generation, progress)
        self._running = weakref.ref(pieces)
        _open_streams[pieces] = threading.get_ident()
        return pieces

    def generate(self, prompt: prompts.Prompt, **options: Any) -> str:
        """The whole reply. It takes the options of `stream`."""
        with contextlib.closing(self.stream(prompt, **options)) as pieces:
            return "".join(piece.text for piece in pieces)

    def fork(self) -> Session:
        """A session that starts where this one stands. They share memory until they differ."""
        other = copy.copy(self)
        other._sequence, other._prefixes = self._as_seen(), self._prefixes.fork()
        other.stats, other.logprobs = replace(self.stats), list(self.logprobs)
        other._running, other._replying = lambda: None, None
        return other

    def save(self, path: PathLike) -> None:
        """Write the cache of `tokens` to a file."""
        self._prefixes.save(self._as_seen(), path)

    def load(self, path: PathLike) -> None:
        """Go on from a file that `save` wrote. One that is damaged or another model's raises."""
        self._cancel()
        self._sequence = self._prefixes.load(path, replaces=self._sequence)
        self._replying = None

    # The server builds on these four, in place of `stream`.

    def _warm_up(self, rows: int = 1) -> None:
        """Compile now what up to `rows` conversations at a time would otherwise wait for."""
        streaming = self.model.streaming
        with streaming.rehearsal() if streaming else contextlib.nullcontext():
            warm_up(self.model, self._drafter, rows, self.tokenizer)

    def _scheduler(self, most: int) -> Scheduler:
        """One for up to `most` generations at a time, which shares this session's caches."""
        self._prefixes.keep_more(most - 1)
        return Scheduler(self.model, self._drafter, self._prefixes, most, self._lookup)

    def _encode(
        self, prompt: prompts.Prompt, chat: Mapping[str, Any], images: Sequence[Any] = ()
    ) -> prompts.Encoded:
        return prompts.encode(prompt, self.tokenizer, self.model.config, chat, images)

    def _generation(
        self,
        prompt: prompts.Encoded,
        picker: Picker,
        max_tokens: int | None,
        stop: str | Sequence[str],
        score_prompt: bool = False,
    ) -> Generation:
        limit = self.model.config.max_position_embeddings - len(prompt.tokens)
        if max_tokens is not None:
            require_number("max_tokens", max_tokens, whole=True)
            limit = min(limit, max_tokens)
        reply = Reply(self.tokenizer, stop, limit)
        return Generation(self.model, self._drafter, prompt, picker, reply, score_prompt)

    def _cancel(self) -> None:
        if (pieces := self._running()) is not None:
            pieces.close()

    def _run(
        self, generation: Generation, progress: Progress | None
    ) -> Generator[Piece, None, None]:
        self._replying = None
        sequence = self._sequence = self._prefixes.exchange(self._sequence, generation.prefix)
        generation.start_from(sequence)
        self.stats, self.logprobs = generation.stats, []
        try:
            _read_prompt(self.model, generation, progress)
            self._replying = generation
            for _ in self._decode(generation):
                # A step makes at most one piece, so the caller has seen all of `tokens`.
                if generation.pieces and not generation.finished:
                    yield self._take_piece(generation)
            if generation.error:
                raise generation.error
        except BadLogits:
            self._prefixes.clear()
            self._sequence = self._prefixes.empty()
            raise
        finally:
            self._store(sequence)
        # Only now, so that whoever has the whole reply can count on its cache being on disk.
        yield self._take_piece(generation)

    def _decode(self, generation: Generation) -> Iterator[None]:
        """Yields after each step, until the generation has finished."""
        loop = DecodeLoop(self.model, self._drafter, lookup=self._lookup)
        loop.join(generation)
        while not generation.finished:
            loop.step()
            yield

    def _take_piece(self, generation: Generation) -> Piece:
        piece = generation.pieces.popleft()
        self.logprobs += piece.logprobs or ()
        return piece

    def _as_seen(self) -> CachedSequence:
        """A copy of the current sequence that stands at `tokens`, even in the middle of a reply."""
        sequence = self._sequence.fork()
        if self._replying:
            self._replying.align(sequence)
        return sequence

    def _store(self, sequence: CachedSequence) -> None:
        """Leave the sequence at just the tokens that the caller has seen, and write it to disk."""
        generation, self._replying = self._replying, None
        if sequence is not self._sequence:
            return  # Its logits were bad.
        try:
            if generation:
                generation.align(sequence)
        except Error:
            # A streamed model has lost its file. `tokens` stays whole, and the rest is read later.
            self._replying = generation
            raise
        finally:
            sequence.wait()
        if self._prefixes.is_current(sequence):
            self._prefixes.persist(sequence)
        else:
            self._sequence = self._prefixes.empty()


def _read_prompt(model: Model, generation: Generation, progress: Progress | None) -> None:
    total = generation.unread + 1
    with contextlib.ExitStack() as stack:
        if progress is None:
            shown = stack.enter_context(bar("Reading the prompt", total, "tok"))
            progress = lambda done, _: shown.update(done - shown.n)  # noqa: E731
        while generation.unread:
            progress(total - 1 - generation.unread, total)
            if model.streaming:
                _sweep(model.streaming, generation, progress, total)
            else:
                generation.read_prompt(CHUNK)
        generation.finish_prompt()
        progress(total, total)


def _sweep(streaming: Streaming, generation: Generation, progress: Progress, total: int) -> None:
    """A streamed model takes many chunks through one layer at a time, and reports by the layer."""
    done, count = total - 1 - generation.unread, min(generation.unread, streaming.prefill_tokens)
    with streaming.reporting(lambda share: progress(done + int(share * count), total)):
        generation.read_prompt(count)


def _looks_up(model: Model, draft: bool | PathLike) -> bool:
    """With streamed experts it must be asked for, since wrong drafts read experts for nothing."""
    return draft is not False and draft is not None and not (draft == "auto" and model.streaming)


def _drafter(model: Model, draft: bool | PathLike) -> Drafter | None:
    if draft is False or draft is None or draft == "context":
        return None
    if draft == "auto":
        if model.streaming and not model.mtp:
            return None  # Its gigabytes are better spent on experts.
        try:
            return drafters.own(model)
        except (Error, OSError) as error:
            warnings.warn(f"Generating without drafts. {error}", RuntimeWarning, stacklevel=3)
            return None
    if draft is not True:
        return drafters.from_source(model, draft)
    if (drafter := drafters.own(model)) is None:
        raise Error("This model came without a drafter. Give the path of a drafter's GGUF file.")
    return drafter
