"""Talk with a model. Answers go to stdout and reasoning to stderr. Type /help for commands."""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import Error
from ..text import releases
from ..text.chat import Control, encode_chat, render_chat
from ..text.decoding import Decoder
from ..weights.progress import bar
from .chat_options import add_chat_options, chat_options, effort, reply_length
from .options import add_model_options, add_sampling_options, load_from

HELP = """\
/save FOLDER    write the conversation and its cache
/load FOLDER    go on from a saved one
/reset          forget all but the system prompt
/think on|off   reason before answering, or not
/effort NAME    low, high or max
/quit           leave, as Ctrl-D does
Put several lines between two lines of \"\"\". Start with // to send a leading /.
Ctrl-C stops a reply."""

_MESSAGES, _CACHE = "conversation.json", "cache.safetensors"
_FENCE = '"""'
# A reply must not be able to drive the terminal.
_PRINTABLE = {n: "\ufffd" for n in (*range(32), *range(127, 160)) if chr(n) not in "\n\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_sampling_options(parser, max_tokens=200)
    add_chat_options(parser)
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--system-prompt")
    start.add_argument("--resume", type=Path, metavar="FOLDER", help="one that /save wrote")


def run(args: argparse.Namespace) -> None:
    if args.resume:
        _read(args.resume.expanduser())  # A wrong path should not cost the minutes of loading.
    model, tokenizer = load_from(args)
    chat = Chat(session_from(args, model, tokenizer), args)
    if args.resume:
        chat.load(args.resume.expanduser())
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.
        _note("Type /help for commands.")
    for line in _inputs(interactive):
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
    def __init__(self, session: Any, args: argparse.Namespace) -> None:
        self.session, self.options = session, chat_options(args, session.tokenizer)
        self.sampling = {"temp": args.temp, "top_p": args.top_p, "seed": args.seed}
        self.max_tokens = reply_length(args)
        system = [{"role": "system", "content": args.system_prompt}]
        self.messages: list[dict[str, Any]] = system if args.system_prompt else []

    def command(self, line: str) -> None:
        match line.strip().split(maxsplit=1):
            case ["/save", path]:
                self.save(Path(path).expanduser())
            case ["/load", path]:
                self.load(Path(path).expanduser())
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
        prompt = encode_chat(self.session.tokenizer, messages, **self.options)
        shown = _Display(self.options["enable_thinking"])
        decoder, finish = Decoder(self.session.tokenizer), None
        try:
            with (
                _interruptible() as check,
                contextlib.closing(self._stream(prompt, check)) as reply,
            ):
                for piece in reply:
                    shown.add(decoder.decode(piece.tokens))
                    if not (finish := piece.finish_reason):
                        check()
        except _Interrupted:
            pass
        shown.add([decoder.flush()])
        shown.end()
        if shown.message["content"] or finish == "stop":
            self.messages = [*messages, shown.message]
        else:
            _note("There was no answer yet, so that message is forgotten.")
        ending = {None: "Stopped. ", "length": "Reached --max-tokens or the context's end. "}
        _note(ending.get(finish, "") + describe(self.session.stats))

    def _stream(self, prompt: list[int], check: Callable[[], None]) -> Generator[Any, None, None]:
        with bar("Reading the prompt", len(prompt), "tok") as shown:

            def progress(done: int, total: int) -> None:
                shown.total = total
                shown.update(done - shown.n)
                if done == total:
                    shown.close()
                check()

            yield from self.session.stream(
                prompt, max_tokens=self.max_tokens, progress=progress, **self.sampling
            )

    def save(self, folder: Path) -> None:
        if not self.messages:
            raise Error("There is nothing to save yet. Send a message first.")
        text = json.dumps({"version": 1, "options": self.options, "messages": self.messages})
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # The words first: a cache can be computed again.
            partial = folder / f"{_MESSAGES}.partial"
            partial.write_text(text)
            partial.replace(folder / _MESSAGES)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot write to {folder}: {error}. Choose another folder.") from None
        self.session.save(folder / _CACHE)
        _note(f"Saved {len(self.messages)} messages in {folder}.")

    def load(self, folder: Path) -> None:
        self.messages, options = _read(folder)
        self.options |= options
        try:
            self.session.load(folder / _CACHE)
        except Error as error:
            warnings.warn(f"The conversation will be read again. {error}", stacklevel=1)
        _note(f"Resumed {len(self.messages)} messages from {folder}.")


def _read(folder: Path) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the way of thinking. The format is that of whichever model is loaded."""
    try:
        saved = json.loads((folder / _MESSAGES).read_bytes())
        if saved["version"] != 1:
            raise ValueError(f"it has version {saved['version']!r}")
        render_chat(saved["messages"], **saved["options"])
        options = {name: saved["options"][name] for name in ("enable_thinking", "reasoning_effort")}
    except (OSError, ValueError, KeyError, TypeError, RecursionError, Error) as error:
        raise Error(f"Cannot resume {folder}: {error}. Give a folder that /save wrote.") from None
    return saved["messages"], options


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


def _inputs(interactive: bool) -> Iterator[str]:
    prompts = (">> ", ".. ") if interactive else ("", "")
    while True:
        try:
            if (line := input(prompts[0])).strip() == _FENCE:
                line = "\n".join(iter(lambda: input(prompts[1]), _FENCE))
                line = "/" + line if line.startswith("/") else line
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise Error(f"The input is not UTF-8 text ({error}). Send it as UTF-8.") from None
        except KeyboardInterrupt:
            if not interactive:
                raise
            _note("\nType /quit or Ctrl-D to leave.")
        else:
            yield line


def _note(text: str) -> None:
    print(text, file=sys.stderr)
