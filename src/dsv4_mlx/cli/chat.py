"""Talk with a model. Answers go to stdout and reasoning to stderr. Type /help for commands."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import warnings
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from ..backend.residency import KeepAlive
from ..engine.reply import Piece
from ..engine.session import Session
from ..errors import Error, Interrupted
from ..text import releases
from ..text.chat import encode_chat
from ..text.decoding import Decoder
from ..text.messages import Control
from . import chat_saved, screen
from .chat_options import add_chat_options, chat_options, effort, reply_length
from .keyboard import Keyboard, is_command, not_a_command
from .options import add_model_options, add_sampling_options
from .screen import note
from .sessions import add_session_options, session_from
from .signals import Signals

HELP = """\
/save FOLDER    write the conversation and its cache
/load FOLDER    go on from a saved one
/reset          forget all but the system prompt
/think on|off   reason before answering, or not
/effort NAME    low, high or max
/quit           leave, as Ctrl-D does
Put several lines between two lines of \"\"\". Start with // to send a leading /.
Ctrl-C stops a reply."""
_COMMANDS = ("/save", "/load", "/reset", "/think on", "/think off", "/effort", "/help", "/quit")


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
    signals = Signals()
    chat = Chat(session_from(args), args, signals)
    if args.resume:
        chat.load(args.resume)
        # Flags outrank what was saved.
        given = {"enable_thinking": args.thinking, "reasoning_effort": args.reasoning_effort}
        chat.options |= {name: value for name, value in given.items() if value is not None}
    chat.session._warm_up()
    keyboard = Keyboard(signals, KeepAlive(chat.session.model.backend), _COMMANDS)
    with signals:
        for text in keyboard.messages():
            try:
                if is_command(text):
                    chat.command(text)
                elif text.strip():
                    chat.answer(text.removeprefix("/"))
            except Error as error:
                if not keyboard.interactive:
                    raise
                note(f"dsv4: {error}")


class Chat:
    def __init__(self, session: Session, args: argparse.Namespace, signals: Signals) -> None:
        self._check = signals.check
        self.session, self.options = session, chat_options(args, session.tokenizer)
        self.sampling = {"temp": args.temp, "top_p": args.top_p, "seed": args.seed}
        self.sampling["max_tokens"] = reply_length(args)
        system = [{"role": "system", "content": args.system_prompt}]
        self.messages: list[dict[str, Any]] = system if args.system_prompt else []
        self._holds_other_text = False
        """Whether the session's cache may hold text that is not in `messages`."""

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
                note(HELP)
            case _:
                raise not_a_command(line)

    def answer(self, text: str) -> None:
        messages = [*self.messages, {"role": "user", "content": text}]
        shown = _Display(self.options["enable_thinking"])
        decoder, finish = Decoder(self.session.tokenizer), None
        self._holds_other_text = True
        with contextlib.suppress(Interrupted), contextlib.closing(self._stream(messages)) as reply:
            for piece in reply:
                shown.add(decoder.decode(piece.tokens))
                if not (finish := piece.finish_reason):
                    self._check()
        shown.add([decoder.flush()])
        shown.end()
        if finish or shown.message["content"] or shown.message["reasoning_content"]:
            self.messages, self._holds_other_text = [*messages, shown.message], False
        else:
            note("The reply had not begun, so that message is forgotten.")
        ending = {None: "Stopped. ", "length": "Reached --max-tokens or the context's end. "}
        note(ending.get(finish, "") + str(self.session.stats))

    def _stream(self, messages: list[dict[str, Any]]) -> Generator[Piece, None, None]:
        with screen.prefill_bar(self._check) as progress:
            yield from self.session.stream(
                messages, progress=progress, **self.sampling, **self.options
            )

    def save(self, folder: Path) -> None:
        if not self.messages:
            raise Error("There is nothing to save yet. Send a message first.")
        # The words first: a cache can be computed again.
        chat_saved.write(folder, self.messages, self.options)
        # A system prompt alone gets no cache: trimmed back to it, one has traces of what followed.
        if self._has_begun():
            with contextlib.suppress(Interrupted):  # Ctrl-C leaves the cache out.
                if self._holds_other_text:
                    self._read_messages()
                self.session.save(folder / chat_saved.CACHE)
        note(f"Saved {len(self.messages)} messages in {folder}.")

    def _has_begun(self) -> bool:
        return any(message["role"] != "system" for message in self.messages)

    def _read_messages(self) -> None:
        """Make the session's cache that of `messages` and nothing else."""
        tokenizer, options = self.session.tokenizer, self.options
        tokens = encode_chat(tokenizer, self.messages, add_generation_prompt=False, **options)
        with screen.prefill_bar(self._check) as progress:
            self.session.generate(tokens, max_tokens=0, progress=progress)
        self._holds_other_text = False

    def load(self, folder: Path) -> None:
        self.messages, options = chat_saved.read(folder)
        self.options |= options
        self._holds_other_text = True
        try:
            if self._has_begun():
                self.session.load(folder / chat_saved.CACHE)
                self._holds_other_text = False
        except Error as error:
            warnings.warn(f"The conversation will be read again. {error}", stacklevel=1)
        note(f"Resumed {len(self.messages)} messages from {folder}.")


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
                screen.stream(piece, self._thinking)

    def end(self) -> None:
        if not self._thinking or self.message["reasoning_content"]:
            screen.stream("\n", self._thinking)
