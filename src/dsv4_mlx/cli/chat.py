"""Talk with a model. Answers go to stdout and reasoning to stderr. Type /help for commands."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..backend.residency import KeepAlive
from ..engine.reply import Piece
from ..engine.session import Session
from ..errors import Error
from ..progress import bar
from ..text import releases
from ..text.decoding import Decoder
from ..text.messages import Control
from . import chat_saved
from .chat_options import add_chat_options, chat_options, effort, reply_length
from .options import add_model_options, add_sampling_options
from .sessions import add_session_options, session_from

HELP = """\
/save FOLDER    write the conversation and its cache
/load FOLDER    go on from a saved one
/reset          forget all but the system prompt
/think on|off   reason before answering, or not
/effort NAME    low, high or max
/quit           leave, as Ctrl-D does
Put several lines between two lines of \"\"\". Start with // to send a leading /.
Ctrl-C stops a reply."""

_FENCE = '"""'
# A reply must not be able to drive the terminal.
_PRINTABLE = {n: "\ufffd" for n in (*range(32), *range(127, 160)) if chr(n) not in "\n\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_sampling_options(parser, max_tokens=200)
    add_chat_options(parser)
    add_session_options(parser)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--system-prompt")
    start.add_argument(
        "--resume",
        type=lambda text: Path(os.path.expanduser(text)),
        metavar="FOLDER",
        help="one that /save wrote",
    )


def run(args: argparse.Namespace) -> None:
    if args.resume:
        chat_saved.read(args.resume)  # A wrong path should not cost a long load.
    chat = Chat(session_from(args), args)
    if args.resume:
        chat.load(args.resume)
        # Flags outrank what was saved.
        given = {"enable_thinking": args.thinking, "reasoning_effort": args.reasoning_effort}
        chat.options |= {name: value for name, value in given.items() if value is not None}
    chat.session._warm_up()
    keep_alive = KeepAlive(chat.session.model.backend)
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.
        _note("Type /help for commands.")
    for line in _inputs(interactive, keep_alive):
        if line.strip() in ("/quit", "/exit"):
            break
        try:
            if line.startswith("/") and not line.startswith("//"):
                chat.command(line)
            elif line.strip():
                chat.answer(line.removeprefix("/"))
        except Error as error:
            if not interactive:
                raise
            _note(f"dsv4: {error}")


class Chat:
    def __init__(self, session: Session, args: argparse.Namespace) -> None:
        self.session, self.options = session, chat_options(args, session.tokenizer)
        self.sampling = {"temp": args.temp, "top_p": args.top_p, "seed": args.seed}
        self.sampling["max_tokens"] = reply_length(args)
        system = [{"role": "system", "content": args.system_prompt}]
        self.messages: list[dict[str, Any]] = system if args.system_prompt else []

    def command(self, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case ["/save", path]:
                self.save(_folder(path))
            case ["/load", path]:
                self.load(_folder(path))
            case ["/reset"]:
                self.messages = [m for m in self.messages[:1] if m["role"] == "system"]
            case ["/think", "on" | "off" as state]:
                self.options["enable_thinking"] = state == "on"
            case ["/effort", name]:
                releases.named(self.options["release"]).effort_text(effort(name))
                self.options |= {"reasoning_effort": effort(name), "enable_thinking": True}
            case ["/help"]:
                _note(HELP)
            case _:
                raise Error(f"{line.strip()!r:.40} is not a command. Type /help for the list.")

    def answer(self, text: str) -> None:
        messages = [*self.messages, {"role": "user", "content": text}]
        shown = _Display(self.options["enable_thinking"])
        decoder, finish = Decoder(self.session.tokenizer), None
        try:
            with (
                _interruptible() as check,
                contextlib.closing(self._stream(messages, check)) as reply,
            ):
                for piece in reply:
                    shown.add(decoder.decode(piece.tokens))
                    if not (finish := piece.finish_reason):
                        check()
        except _Interrupted:
            pass
        shown.add([decoder.flush()])
        shown.end()
        if finish or shown.message["content"] or shown.message["reasoning_content"]:
            self.messages = [*messages, shown.message]
        else:
            _note("The reply had not begun, so that message is forgotten.")
        ending = {None: "Stopped. ", "length": "Reached --max-tokens or the context's end. "}
        _note(ending.get(finish, "") + str(self.session.stats))

    def _stream(
        self, messages: list[dict[str, Any]], check: Callable[[], None]
    ) -> Generator[Piece, None, None]:
        with bar("Reading the prompt", 1, "tok") as shown:

            def progress(done: int, total: int) -> None:
                shown.total = total
                shown.update(done - shown.n)
                if done == total:
                    shown.close()
                check()

            yield from self.session.stream(
                messages, progress=progress, **self.sampling, **self.options
            )

    def save(self, folder: Path) -> None:
        if not self.messages:
            raise Error("There is nothing to save yet. Send a message first.")
        # The words first: a cache can be computed again.
        chat_saved.write(folder, self.messages, self.options)
        if self.session.tokens:
            self.session.save(folder / chat_saved.CACHE)
        _note(f"Saved {len(self.messages)} messages in {folder}.")

    def load(self, folder: Path) -> None:
        self.messages, options = chat_saved.read(folder)
        self.options |= options
        try:
            self.session.load(folder / chat_saved.CACHE)
        except Error as error:
            warnings.warn(f"The conversation will be read again. {error}", stacklevel=1)
        _note(f"Resumed {len(self.messages)} messages from {folder}.")


def _folder(typed: str) -> Path:
    """Spaces may be bare, or quoted or escaped, as a terminal writes a folder dropped on it."""
    with contextlib.suppress(ValueError):
        (typed,) = shlex.split(typed)
    return Path(os.path.expanduser(typed))


class _Display:
    """Prints a reply as it comes, and keeps it as a message."""

    def __init__(self, thinking: bool) -> None:
        self.message = {"role": "assistant", "content": "", "reasoning_content": ""}
        self._thinking = thinking

    def add(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            if self._thinking and isinstance(piece, Control) and piece == releases.END_THINK:
                self.end()
                self._thinking = False
            elif piece:
                self.message["reasoning_content" if self._thinking else "content"] += piece
                self._print(piece)

    def end(self) -> None:
        if not self._thinking or self.message["reasoning_content"]:
            self._print("\n")

    def _print(self, text: str) -> None:
        stream = sys.stderr if self._thinking else sys.stdout
        if stream.isatty():
            text = text.translate(_PRINTABLE)
            text = f"\x1b[2m{text}\x1b[0m" if self._thinking else text
        print(text, end="", file=stream, flush=True)


class _Interrupted(Exception):
    pass


@contextlib.contextmanager
def _interruptible() -> Iterator[Callable[[], None]]:
    """Ctrl-C takes effect between steps, where the cache is whole. A second one is immediate."""
    pressed = threading.Event()

    def handle(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, before)

    def check() -> None:
        if pressed.is_set():
            raise _Interrupted

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, handle)
    try:
        yield check
    finally:
        signal.signal(signal.SIGINT, before)


def _inputs(interactive: bool, keep_alive: KeepAlive) -> Iterator[str]:
    def read(prompt: str) -> str:
        with keep_alive.waiting():
            line = input(prompt if interactive else "")
        # Python lets bytes that are not UTF-8 through in some locales, as lone surrogates.
        return line.encode(errors="surrogateescape").decode("utf-8-sig").removesuffix("\r")

    while True:
        try:
            if (line := read(">> ")).strip() == _FENCE:
                lines = []
                with contextlib.suppress(EOFError):
                    while (line := read(".. ")).strip() != _FENCE:
                        lines.append(line)
                line = "\n".join(lines)
                line = "/" + line if line.startswith("/") else line
        except EOFError:
            return
        except UnicodeDecodeError as error:
            if not interactive:
                raise Error(f"The input is not UTF-8 text ({error}). Save it as UTF-8.") from None
            _note("dsv4: That was not UTF-8 text. Type it again.")
        except KeyboardInterrupt:
            if not interactive:
                raise
            _note("\nType /quit or Ctrl-D to leave.")
        else:
            yield line


def _note(text: str) -> None:
    print(text, file=sys.stderr)
