"""The one thread that runs the model, and the queue in front of it."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.constraint import Constraint
from ..engine.generation import Generation
from ..engine.penalties import penalties
from ..engine.picker import BadLogits, Picker
from ..engine.sampler import Sampler
from ..errors import Error
from .metrics import Metrics
from .refusal import Refusal
from .settings import Settings
from .work import Chat, Output, Timings, Work

log = logging.getLogger("dsv4_mlx.serve")

_STARTING_SECONDS = 0.05
"""Between two steps. A start may load a cache from disk, and the running streams wait for it."""


@dataclass(eq=False)
class Job:
    work: Work
    deliver: Callable[[Output | Refusal], None]
    cancelled: bool = False
    submitted: float = field(default_factory=time.perf_counter)
    answered: bool = False
    """Whether it has had any output."""


class Worker:
    """`submit`, `cancel`, `load` and `stop` are for other threads."""

    def __init__(self, session: Any, settings: Settings) -> None:
        self._session, self._settings = session, settings
        self._scheduler = session._scheduler(settings.max_concurrency)
        self._waiting: deque[deque[Job]] = deque()
        """For each request, those of its jobs that have not started."""
        self._changed = threading.Condition()
        self._running: dict[Job, Generation | None] = {}
        """None while its prompt is being encoded."""
        self.metrics = Metrics(self.load)
        self.stopping = False

    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting)}

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue one request, which has a job for each of its prompts and choices."""
        settings = self._settings
        with self._changed:
            if self.stopping:
                raise _stopped()
            if sum(self.load().values()) >= settings.max_concurrency + settings.max_queue:
                message = f"The queue of {settings.max_queue} is full. Try again shortly."
                raise Refusal(message, 429)
            self._waiting.append(deque(jobs))
            self._changed.notify()

    def cancel(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            for job in jobs:
                job.cancelled = True
            # A job is cancelled alone only once it has started, so its request stays in the queue.
            self._waiting = deque(left for left in self._waiting if not left[0].cancelled)

    def stop(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self.stopping = True

    def run(self, idle: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop`, calling `idle` while there is nothing to do.

        Call it from the thread that loaded the model, which owns MLX's streams.
        """
        while not self.stopping:
            until = time.perf_counter() + _STARTING_SECONDS
            while self._waiting and time.perf_counter() < until and (job := self._next()):
                self._start(job)
            if self._running:
                self._step()
            else:
                idle()
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting, timeout=0.1)
        self._scheduler.close()
        with self._changed:
            for job in [*self._running, *(left[0] for left in self._waiting)]:
                job.deliver(_stopped())
            self._running.clear()
            self._waiting.clear()

    def _next(self) -> Job | None:
        """Requests take turns, so that one with many prompts does not hold up the others."""
        with self._changed:
            if not self._waiting:
                return None
            work = self._waiting[0][0].work
            if not self._scheduler.has_room(work.size + work.max_tokens):
                return None
            left = self._waiting.popleft()
            self._running[job := left.popleft()] = None
            if left:
                self._waiting.append(left)
            return job

    def _start(self, job: Job) -> None:
        try:
            generation = self._running[job] = self._generation(job.work)
        # One request's fault must not end the server.
        except Exception as error:
            del self._running[job]
            return self._fail(job, error)
        self._scheduler.add(generation)

    def _generation(self, work: Work) -> Generation:
        session, constraint = self._session, None
        if isinstance(chat := work.prompt, Chat):
            options = chat.options | {"_reply_start": chat.reply_start}
            prompt = session._encode(chat.messages, options)
        else:
            prompt = session._encode(work.prompt, {})
        if work.grammar or work.budget:
            constraint = Constraint(session.tokenizer, work.grammar, work.in_reasoning, work.budget)
        sampler = Sampler.seeded(**work.sampling)
        processors = penalties(len(prompt.tokens), **work.penalties)
        picker = Picker(prompt.tokens, sampler, None, processors, constraint, work.logprobs)
        return session._generation(prompt, picker, work.max_tokens, work.stop, work.score_prompt)

    def _step(self) -> None:
        self._scheduler.step()
        for job, generation in list(self._running.items()):
            assert generation is not None
            if cut_short := job.cancelled and not generation.finished:
                self._scheduler.cancel(generation)
            if generation.finished:
                # Before the last output, so that a client's next request finds the room free.
                del self._running[job]
                self.metrics.count(_timings(generation))
            self._deliver(job, generation)
            if generation.error:
                self._fail(job, generation.error)
            elif generation.finished:
                early = ", ended early by a stop string or a hang-up" if cut_short else ""
                log.info("%s%s", generation.stats, early)

    def _deliver(self, job: Job, generation: Generation) -> None:
        while generation.pieces:
            piece, stats = generation.pieces.popleft(), generation.stats
            if not job.answered:
                job.answered = True
                self.metrics.first_token.observe(time.perf_counter() - job.submitted)
            counts = stats.prompt_tokens, stats.cached_tokens
            scores = piece.logprobs or (), generation.prompt_logprobs or ()
            timings, reason = _timings(generation), piece.finish_reason
            job.deliver(Output(piece.text, piece.tokens, *counts, reason, timings, *scores))

    def _fail(self, job: Job, error: Exception) -> None:
        self.metrics.failures.inc()
        if isinstance(error, Error):
            log.warning("%s", error)
            job.deliver(Refusal(str(error), 500 if isinstance(error, BadLogits) else 400))
        else:
            log.error("A request failed.", exc_info=error)
            job.deliver(Refusal(f"The model failed ({type(error).__name__}). See its log.", 500))


def _timings(generation: Generation) -> Timings:
    return Timings(replace(generation.stats), *generation.seconds)


def _stopped() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)
