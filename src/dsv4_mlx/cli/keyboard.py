"""What the user types in `chat` and `agent`: from a terminal, with line editing, or from a pipe."""

from __future__ import annotations

import contextlib
import sys
import termios
from collections.abc import Iterator, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from ..backend.residency import KeepAlive
from ..errors import Error
from .screen import note
from .signals import Signals

_FENCE = '"""'


class Keyboard:
    def __init__(self, signals: Signals, keep_alive: KeepAlive, commands: Sequence[str]) -> None:
        self.interactive = sys.stdin.isatty()
        self._signals, self._keep_alive = signals, keep_alive
        self._editor = _editor(commands) if self.interactive else None

    def messages(self) -> Iterator[str]:
        """Each message or command, until the input ends or says /quit."""
        if self.interactive:
            note("Type /help for commands.")
        while True:
            try:
                text = self._message()
            except EOFError:
                return
            except UnicodeDecodeError as error:
                if not self.interactive:
                    raise Error(
                        f"The input is not UTF-8 text ({error}). Save it as UTF-8."
                    ) from None
                note("dsv4: That was not UTF-8 text. Type it again.")
            except KeyboardInterrupt:
                if not self.interactive:
                    raise
                note("Type /quit or Ctrl-D to leave.")
            else:
                if text.strip() in ("/quit", "/exit"):
                    return
                yield text

    def answer(self, question: str) -> str:
        """A line typed after `question` appeared. Keys that were pressed before do not count."""
        editor = _editor(())
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(editor.input)
        with self._signals.waiting(), self._keep_alive.waiting():
            return editor.prompt(question, handle_sigint=False)

    def _message(self) -> str:
        text = self._read(">> ")
        first, *lines = text.strip().split("\n")
        if first.strip() != _FENCE:
            return text
        # A paste arrives whole, so one read can hold several lines, and the closing fence.
        with contextlib.suppress(EOFError):
            while not lines or lines[-1].strip() != _FENCE:
                lines += self._read(".. ").split("\n")
            lines.pop()
        text = "\n".join(lines)
        return "/" + text if text.startswith("/") else text

    def _read(self, prompt: str) -> str:
        with self._signals.waiting(), self._keep_alive.waiting():
            line = self._editor.prompt(prompt, handle_sigint=False) if self._editor else input()
        # Python lets bytes that are not UTF-8 through in some locales, as lone surrogates.
        return line.encode(errors="surrogateescape").decode("utf-8-sig").removesuffix("\r")


def is_command(text: str) -> bool:
    return text.startswith("/") and not text.startswith("//")


def not_a_command(text: str) -> Error:
    return Error(f"{text.strip()!r:.40} is not a command. Type /help for the list.")


def _editor(commands: Sequence[str]) -> PromptSession[str]:
    return PromptSession(
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        output=create_output(sys.stderr if sys.stderr.isatty() else sys.stdout),
    )
