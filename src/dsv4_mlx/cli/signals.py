"""Ctrl-C and other signals, held until the conversation and its cache are whole."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from ..errors import Interrupted


class Signals:
    """Inside its `with` block, `check` acts on the signals, however many of them arrived.

    Args:
        leave_on: Signals that end the process with `SystemExit`, so that it can save first.
    """

    def __init__(self, *leave_on: signal.Signals) -> None:
        # One that is ignored, as under `nohup`, stays so.
        wanted = [number for number in leave_on if signal.getsignal(number) != signal.SIG_IGN]
        self._numbers = [signal.SIGINT, *wanted]
        self._before: list[Any] = []
        self._pressed = self._waiting = False
        self._exit_status = 0

    def __enter__(self) -> Signals:
        self._before = [signal.signal(number, self._handle) for number in self._numbers]
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in zip(self._numbers, self._before, strict=True):
            signal.signal(number, handler)

    def check(self) -> None:
        if self._exit_status:
            raise SystemExit(self._exit_status)
        if self._pressed:
            raise Interrupted

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While the user is asked for something, a signal acts at once. Earlier presses lapse."""
        self._pressed = False
        try:
            self._waiting = True
            if self._exit_status:
                raise SystemExit(self._exit_status)
            yield
        finally:
            self._waiting = False

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            self._pressed = True
        else:
            self._exit_status = 128 + number
        if self._waiting:
            self._waiting = False  # So that a second press does not break the first one's handling.
            raise SystemExit(self._exit_status) if self._exit_status else KeyboardInterrupt
