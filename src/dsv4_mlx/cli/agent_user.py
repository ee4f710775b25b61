"""The agent's user, at a terminal: what they are shown, and what they are asked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from ..agent.tools import Action, Permission
from ..backend.residency import KeepAlive
from ..errors import Interrupted
from . import screen
from .keyboard import Keyboard
from .signals import Signals

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_OUTPUT_LINES = 12
_OUTPUT_COLUMNS = 200
_QUIET_TOKENS = 32
"""A shorter silence may be a tag that is only being quoted."""


class Terminal:
    """Implements `agent.user.User`. `allowed` is what may be done without asking."""

    def __init__(
        self, keyboard: Keyboard, signals: Signals, keep_alive: KeepAlive, allowed: set[Permission]
    ) -> None:
        self._keyboard, self._signals, self._keep_alive = keyboard, signals, keep_alive
        self._allowed, self._console = allowed, screen.console()
        self._open_line: bool | None = None
        """Whether the unfinished line is reasoning, or None at the start of a line."""
        self._counter: Live | None = None

    def check(self) -> None:
        self._signals.check()

    def prefill(self) -> AbstractContextManager[Callable[[int, int], None]]:
        return screen.prefill_bar(self.check)

    def idle(self) -> AbstractContextManager[None]:
        return self._keep_alive.waiting()

    def stream(self, text: str, reasoning: bool) -> None:
        self._hide_counter()
        if reasoning != self._open_line:
            self._end_line()
        # Even through a pipe such as `tee`, a reply could hide the next question.
        screen.stream(screen.printable(text), reasoning)
        self._open_line = None if text.endswith("\n") else reasoning

    def writing_call(self, tokens: int) -> None:
        if tokens >= _QUIET_TOKENS and sys.stderr.isatty():
            if not self._counter:
                self._end_line()
                self._counter = Live(console=self._console, auto_refresh=False, transient=True)
                self._counter.start()
            self._counter.update(Text(f"Writing a call: {tokens:,} tokens", "dim"), refresh=True)

    def end_reply(self) -> None:
        self._hide_counter()
        self._end_line()

    def note(self, text: str) -> None:
        self._print(text, "dim")

    def allows(self, action: Action) -> bool:
        self._print(f"* {action.title}", "bold")
        if action.needs is None:
            return True
        self._preview(action)
        if action.needs in self._allowed:
            return True
        # The answer must come from someone who has seen the preview.
        if not (self._keyboard.interactive and sys.stderr.isatty()):
            self._print(f"Refused: there is no terminal to ask at. See --allow-{action.needs}s.")
            return False
        return self._ask(action.needs, action)

    def show_result(self, action: Action | None, result: str) -> None:
        if action is None:
            self._print(result, "red")
        elif action.needs == "command":
            for line in result.splitlines()[-_OUTPUT_LINES:]:
                self._print(f"  {line[:_OUTPUT_COLUMNS]}", "dim")

    def _hide_counter(self) -> None:
        if self._counter:
            self._counter.stop()
        self._counter = None

    def _end_line(self) -> None:
        if self._open_line is not None:
            screen.stream("\n", self._open_line)
        self._open_line = None

    def _ask(self, kind: Permission, action: Action) -> bool:
        # The file's name, or the start of a long command, may have scrolled off the screen.
        lines = len(action.preview)
        subject = "run this command" + (f" of {lines:,} lines" if lines > 1 else "")
        subject = screen.spelled_out(action.title) if kind == "write" else subject
        question = f"May it {subject}? [y]es, [N]o, [a]ll {kind}s: "
        while True:
            try:
                answer = self._keyboard.answer(question).strip().lower()
            except (KeyboardInterrupt, EOFError):
                raise Interrupted from None
            if answer in ("a", "all"):
                self._allowed.add(kind)
            if answer in ("a", "all", "y", "yes", "n", "no", ""):
                return answer.startswith(("a", "y"))

    def _preview(self, action: Action) -> None:
        styles = _DIFF_STYLES if action.needs == "write" else {}
        lines = [
            Text(screen.spelled_out(line), styles.get(line[:1], "")) for line in action.preview
        ]
        # In a frame, no line can pass for one of the agent's own. Long ones fold, uncut.
        self._console.print(Panel(Text("\n", overflow="fold").join(lines)))

    def _print(self, line: str, style: str = "") -> None:
        self._console.print(Text(screen.spelled_out(line), style), soft_wrap=True)
