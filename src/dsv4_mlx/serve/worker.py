"""The one thread that runs the model, and the queue in front of it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ..errors import Error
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
class Work:
    prompt: list[int]
    max_tokens: int
    options: dict[str, Any]
    """For `Session.stream`."""
    budget: Budget | None = None


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]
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

    def run(self) -> None:
        """Until `stop`. Call it from the thread that loaded the model: MLX's streams are its."""
        while not self.stopping:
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
            with closing(self._generate(job.work, check)) as outputs:
                for output in outputs:
                    job.deliver(output)
                    if output.finish_reason is None:
                        check()
        except _Cancelled:
            job.deliver(_stopped())
        except Error as error:
            log.warning("%s", error)
            job.deliver(Refusal(str(error), 500))
        # One request's fault must not end the server.
        except Exception as error:
            log.exception("A request failed.")
            job.deliver(Refusal(f"The model failed ({type(error).__name__}). See its log.", 500))
        else:
            stats = self._session.stats
            log.info(
                "%d prompt tokens (%d cached) at %.0f/s, %d generated at %.1f/s%s",
                *(stats.prompt_tokens, stats.cached_tokens, stats.prefill_tps),
                *(stats.generated_tokens, stats.decode_tps),
                f", {stats.accepted} of {stats.drafted} drafts accepted" if stats.drafted else "",
            )

    def _generate(self, work: Work, progress: Callable[..., None]) -> Generator[Output, None, None]:
        budget, reasoning = work.budget, []
        with closing(self._stream(work.prompt, work.max_tokens, work, progress)) as outputs:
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
        yield Output("", [budget.end], output.cached_tokens, None)
        prompt = [*work.prompt, *reasoning, budget.end]
        yield from self._stream(prompt, work.max_tokens - len(reasoning) - 1, work, progress)

    def _stream(
        self, prompt: list[int], max_tokens: int, work: Work, progress: Callable[..., None]
    ) -> Generator[Output, None, None]:
        stream = self._session.stream(
            prompt, max_tokens=max_tokens, progress=progress, **work.options
        )
        with closing(stream):
            for piece in stream:
                cached = self._session.stats.cached_tokens
                yield Output(piece.text, list(piece.tokens), cached, piece.finish_reason)


def _stopped() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)
