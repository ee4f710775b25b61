"""`Session`: generation that reuses whatever it has read before."""

from __future__ import annotations

import atexit
import contextlib
import copy
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..cache.images import keyed
from ..cache.sequence import recomputed_by_trim, set_images
from ..checkpoint import drafters
from ..errors import Error
from ..models import Model
from ..models.drafter import Drafter
from ..progress import bar
from . import decoding, prompts
from .prefix_cache import PathLike, PrefixCache
from .reply import Piece, Reply
from .sampler import BadLogits, Sampler, require_number
from .sequence import CachedSequence, hidden_kept
from .speculative import speculate
from .stats import Stats
from .warm_up import warm_up

CACHE_BYTES = 10 * 10**9
CHUNK = 2048
"""Tokens of a prompt between two reports of progress."""
_CLEAR_EVERY = 256
"""Pieces between returns of MLX's spare buffers to the system."""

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
        draft: "auto" drafts with the checkpoint's own head, if it has one that fits; True insists
            on that head; False never drafts; or the path of a drafter's GGUF file.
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
        self._so_far: list[int] | None = None
        self._drafter = _drafter(model, draft)

    @property
    def tokens(self) -> list[int]:
        """The latest prompt and its reply, as far as they got."""
        if self._so_far is not None:
            return list(self._so_far)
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
            images: For V4.1: paths, bytes or PIL images. They open the last message, or take the
                place of the image tokens in text or ids, or else follow the first token.
            progress: Called between chunks with how many of the prompt's new tokens have been read,
                and how many there are. It may raise to cancel. By default, a bar on stderr.
            **chat: Options of the chat format, for a list of messages.
        """
        encoded = prompts.encode(prompt, self.tokenizer, self.model.config, chat, images)
        if max_tokens != 0:
            prompts.require_open_turn(prompt, chat)
        limit = self.model.config.max_position_embeddings - len(encoded.tokens)
        if max_tokens is not None:
            require_number("max_tokens", max_tokens, whole=True)
            limit = min(limit, max_tokens)
        if progress is not None and not callable(progress):
            raise Error(f"progress is {progress!r:.40}. Pass a function of (done, total).")
        sampler = Sampler(temp, top_p, top_k, min_p, 0 if seed is None else seed)
        if seed is None and temp:
            sampler = replace(sampler, seed=int(mx.random.randint(0, 2**31 - 1)))
        reply = Reply(self.tokenizer, stop, limit)
        self._cancel()
        pieces = self._run(encoded, sampler, reply, progress)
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
        other.stats = replace(self.stats)
        other._running, other._so_far = lambda: None, None
        return other

    def save(self, path: PathLike) -> None:
        """Write the cache of `tokens` to a file."""
        self._prefixes.save(self._as_seen(), path)

    def load(self, path: PathLike) -> None:
        """Go on from a file that `save` wrote. One that is damaged or another model's raises."""
        self._cancel()
        self._sequence = self._prefixes.load(path, replaces=self._sequence)

    def _warm_up(self) -> None:
        """For `chat` and `serve`: compile now what a conversation would otherwise wait for."""
        warm_up(self.model, self._drafter)

    def _cancel(self) -> None:
        if (pieces := self._running()) is not None:
            pieces.close()

    def _resume(self, tokens: np.ndarray) -> CachedSequence:
        """Make current the sequence that has read the longest prefix of `tokens`."""
        self._prefixes.insert(self._sequence)
        sequence = self._sequence = self._prefixes.fetch(tokens)
        sequence.hidden_layers = self._drafter.hidden_layers if self._drafter else ()
        return sequence

    def _run(
        self, prompt: prompts.Encoded, sampler: Sampler, reply: Reply, progress: Progress | None
    ) -> Generator[Piece, None, None]:
        tokens, images = prompt
        # The last token is always read, since the cache holds no logits.
        sequence = self._resume(keyed(tokens, images)[:-1])
        set_images(sequence.cache, images)
        cached = sequence.length - recomputed_by_trim(sequence.cache, 0)
        stats = self.stats = Stats(len(tokens), cached)
        piece = Piece("", [], "length")
        try:
            started = time.perf_counter()
            self._prefill(sequence, tokens, progress)
            so_far = self._so_far = tokens.tolist()
            read = len(tokens) - stats.cached_tokens
            stats.prefill_tps = read / (time.perf_counter() - started)
            first, uncounted = started, 0
            for count, run in enumerate(self._decode(sequence, so_far, sampler, reply.left)):
                piece, now = reply.add(run), time.perf_counter()
                so_far += piece.tokens
                stats.generated_tokens += len(piece.tokens)
                if count:
                    stats.decode_tps = (stats.generated_tokens - uncounted) / (now - first)
                else:
                    first, uncounted = now, stats.generated_tokens
                    stats.prefill_tps = read / (now - started)
                if piece.finish_reason:
                    break
                yield piece
                if count % _CLEAR_EVERY == 0:
                    mx.clear_cache()
        except BadLogits:
            self._prefixes.clear()
            self._sequence = self._prefixes.empty()
            raise
        finally:
            self._settle(sequence)
        # Only now, so that whoever has the whole reply can count on its cache being on disk.
        yield piece

    def _prefill(
        self, sequence: CachedSequence, tokens: np.ndarray, progress: Progress | None
    ) -> None:
        start, end = sequence.length, len(tokens) - 1
        total = len(tokens) - start
        with contextlib.ExitStack() as stack:
            if progress is None:
                shown = stack.enter_context(bar("Reading the prompt", total, "tok"))
                progress = lambda done, _: shown.update(done - shown.n)  # noqa: E731
            self.model.prefetch(tokens[start:])
            for at in range(start, end, CHUNK):
                progress(at - start, total)
                keep_hidden = self._drafter is not None and end - at - CHUNK < hidden_kept(
                    self.model
                )
                sequence.prefill(self.model, tokens[at : min(at + CHUNK, end)], keep_hidden)
                mx.clear_cache()
            sequence.catch_up(self.model, self._drafter is not None)
            sequence.checkpoint_prompt()
            progress(total, total)

    def _decode(
        self, sequence: CachedSequence, prompt: list[int], sampler: Sampler, limit: int
    ) -> Iterator[list[int]]:
        if not limit:
            return iter(())
        if self._drafter is None:
            return decoding.plain(self.model, sequence, prompt[-1], sampler)
        return speculate(self.model, sequence, prompt, sampler, self._drafter, limit, self.stats)

    def _as_seen(self) -> CachedSequence:
        """A copy of the current sequence that stands at `tokens`, even in the middle of a reply."""
        sequence = self._sequence.fork()
        if self._so_far is not None:
            self._bring_to(sequence, self._so_far)
        return sequence

    def _bring_to(self, sequence: CachedSequence, tokens: list[int]) -> None:
        """Plain decoding runs a token ahead of what it has yielded, and drafting one behind."""
        sequence.drop(sequence.length - len(tokens))
        if unread := tokens[sequence.length :]:
            sequence.prefill(self.model, np.array(unread), self._drafter is not None)

    def _settle(self, sequence: CachedSequence) -> None:
        """Leave the sequence at just the tokens that the caller has seen, and store it."""
        so_far, self._so_far = self._so_far, None
        if sequence is not self._sequence:
            return
        if so_far is not None:
            self._bring_to(sequence, so_far)
        sequence.wait()
        if self._prefixes.is_current(sequence):
            self._prefixes.persist(sequence)
        else:
            self._sequence = self._prefixes.empty()


def _drafter(model: Model, draft: bool | PathLike) -> Drafter | None:
    if draft is False or draft is None:
        return None
    if draft == "auto":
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
