"""Batches of jobs, run on threads that the whole process shares."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue

Job = Callable[[], object]


class Threads:
    """Daemons: an executor takes no work at exit, when a `Session` may still finish a reply."""

    def __init__(self, count: int, name: str) -> None:
        self.count, self._name, self._started = count, name, 0
        self._queue: SimpleQueue[Job] = SimpleQueue()

    def run(self, job: Job) -> None:
        while self._started < self.count:
            self._started += 1
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        self._queue.put(job)

    def _serve(self) -> None:
        while True:
            self._queue.get()()


READERS = Threads(16, "dsv4-read")
"""An SSD reaches its full speed only with many reads under way."""


class Batch:
    """It counts its own running jobs. Futures would not do: Ctrl-C can lose one that was just
    submitted, and its job would then write to a slot that has been given to another expert.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._waiting, self._running = deque(jobs), 0
        self._changed = threading.Condition()
        self._failure: Exception | None = None

    def start(self, threads: Threads = READERS) -> Batch:
        for _ in range(min(threads.count, len(self._waiting))):
            threads.run(self._work)
        return self

    def wait(self) -> None:
        """Until no job is left or running. It raises what the first job to fail raised."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._running)
        if self._failure is not None:
            raise self._failure

    def cancel(self) -> None:
        """Drop the jobs that have not started, and wait for the others."""
        with self._changed:
            self._waiting.clear()
            self._changed.wait_for(lambda: not self._running)

    def _work(self) -> None:
        with self._changed:
            self._running += 1
        try:
            while job := self._next():
                job()
        except Exception as error:
            self._failure = self._failure or error
            self._waiting.clear()
        finally:
            with self._changed:
                self._running -= 1
                if not self._running:
                    self._changed.notify_all()

    def _next(self) -> Job | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None
