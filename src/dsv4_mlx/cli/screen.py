"""What `chat` and `agent` show. Nothing that a model or a file says may drive the terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from ..progress import bar

_PRINTABLE = {n: "\ufffd" for n in (*range(32), *range(127, 160)) if chr(n) not in "\n\t"}


def console() -> Console:
    """For stderr. Strings that are printed to it are never read as markup."""
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    return text.translate(_PRINTABLE)


def spelled_out(line: str) -> str:
    """With an escape such as `\\u202e` for each character that is invisible or moves others."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)


def stream(text: str, reasoning: bool) -> None:
    """Print a part of a reply: the answer to stdout, and reasoning, dimmed, to stderr."""
    file = sys.stderr if reasoning else sys.stdout
    if file.isatty() and reasoning:
        console().print(Text(printable(text), "dim"), end="", soft_wrap=True)
    else:
        print(printable(text) if file.isatty() else text, end="", file=file, flush=True)


@contextlib.contextmanager
def prefill_bar(check: Callable[[], None]) -> Iterator[Callable[[int, int], None]]:
    """A `progress` for `Session.stream` that shows a bar, and calls `check` between chunks."""
    with bar("Reading the prompt", 1, "tok") as shown:

        def progress(done: int, total: int) -> None:
            shown.total = total
            shown.update(done - shown.n)
            if done == total:
                shown.close()
            check()

        yield progress
