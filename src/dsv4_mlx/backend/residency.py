"""Keeps the weights in the GPU's reach on a Mac, where macOS would otherwise page them out."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import mlx.core as mx

from .dispatch import Backend


def wire_memory() -> None:
    """Raise the wired limit to the size that macOS recommends.

    Every call of a model does this, because mlx-lm's generators put the old limit back as they
    end. Setting the limit that is already in force costs nothing.
    """
    if size := _recommended_size():
        mx.set_wired_limit(size)


@cache
def _recommended_size() -> int:
    return int(mx.device_info().get("max_recommended_working_set_size") or 0)


class KeepAlive:
    """Tiny launches while a process waits for its user.

    macOS unmaps even wired memory from a GPU that has been idle for a few seconds, and the next
    token would wait while all the weights are mapped again.
    """

    def __init__(self, backend: Backend) -> None:
        self._interval = backend.tuning.keep_alive_seconds if backend.target else 0
        self._latest = time.monotonic()

    def tick(self) -> None:
        """Launch, if it is time to. Call this often from a loop that waits."""
        if self._interval and time.monotonic() - self._latest >= self._interval:
            wire_memory()
            mx.eval(mx.array(0) + 1)
            self._latest = time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Tick during a blocking call on the main thread, such as `input`."""
        if not self._interval or threading.current_thread() is not threading.main_thread():
            yield
            return
        # A timer signal and not a thread, since MLX gives each thread a GPU queue of its own.
        before = signal.signal(signal.SIGALRM, lambda *_: self.tick())
        try:
            signal.setitimer(signal.ITIMER_REAL, self._interval / 2, self._interval / 2)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
