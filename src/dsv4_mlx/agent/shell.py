"""Runs one command, for a bounded time and with bounded output."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import Interrupted

KEPT_BYTES = 7000
"""Of the output's start, and of its end."""
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0


def run(command: str, folder: Path, timeout: float, check: Callable[[], None]) -> str:
    """Its stdout and stderr, and how it ended. `check` may raise `Interrupted` to stop it."""
    deadline, ending = time.monotonic() + timeout, None
    # In a session of its own it cannot reach the terminal, and its children can be stopped with it.
    with subprocess.Popen(
        ["bash", "-c", command],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        output = _Output(process.stdout.fileno())
        try:
            while process.poll() is None and not ending:
                output.read()
                if output.closed:
                    time.sleep(_POLL_SECONDS / 10)
                check()
                if time.monotonic() > deadline:
                    ending = f"Stopped at its timeout of {timeout:g} s"
        except Interrupted:
            ending = "Stopped by the user"
        finally:
            # SIGTERM comes first, so that a program such as git can remove its lock files.
            _signal_group(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while not output.closed and time.monotonic() < deadline:
                output.read()
            _signal_group(process.pid, signal.SIGKILL)
    status = process.returncode
    ending = ending or (f"Exit status {status}" if status >= 0 else f"Killed by signal {-status}")
    return f"{output.text()}\n[{ending}]".lstrip("\n")


def _signal_group(group: int, number: signal.Signals) -> None:
    # macOS gives PermissionError for a group in which only zombies are left.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


class _Output:
    def __init__(self, pipe: int) -> None:
        self._pipe, self._kept, self._dropped = pipe, bytearray(), 0
        self.closed = False

    def read(self) -> None:
        """Take in what arrives within a moment."""
        if not select.select([self._pipe], [], [], _POLL_SECONDS)[0]:
            return
        data = os.read(self._pipe, 1 << 16)
        self.closed = not data
        self._kept += data
        if (extra := len(self._kept) - 2 * KEPT_BYTES) > 0:
            del self._kept[KEPT_BYTES : KEPT_BYTES + extra]
            self._dropped += extra

    def text(self) -> str:
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        data = self._kept[:KEPT_BYTES] + gap + self._kept[KEPT_BYTES:]
        return data.decode(errors="replace").removesuffix("\n")
