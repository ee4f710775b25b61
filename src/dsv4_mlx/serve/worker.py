"""The one thread that runs the model, and the queue in front of it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.picker import BadLogits
from ..errors import Error
from ..text.chat import Messages
from .refusal import Refusal

log = logging.getLogger("dsv4_mlx.serve")


@dataclass(frozen=True)
class Budget:
    """Reasoning is ended for the model once it has run for this many tokens."""

    tokens: int
    end: int
    """The token that ends it."""
    call: int
    """The token of a tool call, which ends it too."""


@dataclass(frozen=True)
class Chat:
    """A prompt with images, which ids alone cannot carry."""

    messages: Messages
    options: dict[str, Any]
    reply_start: list[int]


@dataclass(frozen=True)
class Work:
    prompt: list[int] | Chat
    size: int
    """The prompt's tokens, with each image at its largest."""
    max_tokens: int
    options: dict[str, Any]
    """For `Session.stream`."""
    budget: Budget | None = None


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    work: Work
    deliver: Callable[[Output | Refusal], None]
    cancelled: threading.Event = field(default_factory=threading.Event)


class _Cancelled(Exception):
    pass


class Worker:
    def __init__(self, session: Any, max_queue: int) -> None:
        self._session, self._max_queue = session, max_queue
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition()
        self._running: Job | None = None
        self.stopping = False

    def load(self) -> dict[str, int]:
        return {"running": int(self._running is not None), "waiting": len(self._waiting)}

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.stopping:
                raise _stopped()
            if sum(self.load().values()) > self._max_queue:
                raise Refusal(f"The queue of {self._max_queue} is full. Try again shortly.", 429)
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        job.cancelled.set()
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)

    def stop(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self.stopping = True

    def run(self, idle: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop`, calling `idle` between requests.

        Call it from the thread that loaded the model, which owns MLX's streams.
        """
        while not self.stopping:
            idle()
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting, timeout=0.1):
                    continue
                self._running = self._waiting.popleft()
            self._serve(self._running)
            self._running = None
        with self._changed:
            while self._waiting:
                self._waiting.popleft().deliver(_stopped())

    def _serve(self, job: Job) -> None:
        def check(*_: int) -> None:
            if job.cancelled.is_set() or self.stopping:
                raise _Cancelled

        try:
            check()
            with closing(self._generate(job.work, check)) as outputs:
                for output in outputs:
                    job.deliver(output)
                    if output.finish_reason is None:
                        check()
        except _Cancelled:
            log.info("A reply was ended early, by a stop string or a hang-up.")
            job.deliver(_stopped())
        except Error as error:
            log.warning("%s", error)
            job.deliver(Refusal(str(error), 500 if isinstance(error, BadLogits) else 400))
        # One request's fault must not end the server.
        except Exception as error:
            log.exception("A request failed.")
            job.deliver(Refusal(f"The model failed ({type(error).__name__}). See its log.", 500))
        else:
            log.info("%s", self._session.stats)

    def _generate(self, work: Work, progress: Callable[..., None]) -> Generator[Output, None, None]:
        budget, reasoning = work.budget, []
        with closing(self._stream(work, [], progress)) as outputs:
            for output in outputs:
                yield output
                if budget and {budget.end, budget.call} & set(output.tokens):
                    budget = None
                if budget and output.finish_reason is None:
                    reasoning += output.tokens
                    if budget.tokens <= len(reasoning) < work.max_tokens - 1:
                        break
            else:
                return
        yield replace(output, text="", tokens=[budget.end])
        yield from self._stream(work, [*reasoning, budget.end], progress)

    def _stream(
        self, work: Work, said: list[int], progress: Callable[..., None]
    ) -> Generator[Output, None, None]:
        """The rest of a reply that starts with `said`."""
        options = work.options | {"max_tokens": work.max_tokens - len(said), "progress": progress}
        if isinstance(chat := work.prompt, Chat):
            options |= chat.options | {"_reply_start": chat.reply_start + said}
            stream = self._session.stream(chat.messages, **options)
        else:
            stream = self._session.stream(chat + said, **options)
        with closing(stream):
            for piece in stream:
                stats = self._session.stats
                counts = stats.prompt_tokens, stats.cached_tokens
                yield Output(piece.text, list(piece.tokens), *counts, piece.finish_reason)


def _stopped() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)
