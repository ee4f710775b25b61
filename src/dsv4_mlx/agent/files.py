"""The tools that read, list and search. Each result is text for the model, of bounded length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import regex
from pathspec import GitIgnoreSpec

from ..errors import Error
from .edits import lines_of
from .workspace import Workspace, is_folder

MAX_CHARACTERS = 16_000
_MAX_LINE = 2000
_MAX_MATCH = 300
_SEARCH_SECONDS = 1.0
"""For one line. Some patterns take exponential time."""


def read(workspace: Workspace, path: Path, start: int, count: int) -> str:
    lines = lines_of(workspace.read(path))
    if not lines:
        return "[The file is empty]"
    if start > len(lines):
        raise Error(f"The file has only {len(lines)} lines. Give a smaller start_line.")
    wanted = enumerate(lines[start - 1 : start - 1 + count], start)
    shown, _ = _bounded(f"{number}\t{_cut(line, _MAX_LINE)}" for number, line in wanted)
    if (following := start + len(shown)) <= len(lines):
        shown.append(f"[The file has {len(lines)} lines. Go on with start_line {following}]")
    return "\n".join(shown)


def listing(workspace: Workspace, folder: Path, glob: str, check: Callable[[], None]) -> str:
    names = (
        workspace.name(path) + ("/" if is_folder(path) else "")
        for path in _matching(workspace, folder, glob, bool(glob), check)
    )
    return _joined(names, "[No files]")


def search(
    workspace: Workspace, path: Path, pattern: str, glob: str, check: Callable[[], None]
) -> str:
    try:
        compiled = regex.compile(pattern)
    except regex.error as error:
        raise Error(f"The pattern is not a regular expression: {error}. Escape it.") from None

    def texts() -> Iterator[tuple[Path, str]]:
        if not path.is_dir():
            yield path, workspace.read(path)
            return
        for file in _matching(workspace, path, glob, True, check):
            try:
                yield file, workspace.read(workspace.resolve(file))
            except (Error, OSError):
                continue  # A folder, a binary file, or a link that leads out.

    def matches() -> Iterator[str]:
        for file, text in texts():
            for number, line in enumerate(lines_of(text), 1):
                check()
                if compiled.search(line, timeout=_SEARCH_SECONDS):
                    yield f"{workspace.name(file)}:{number}:{_cut(line, _MAX_MATCH)}"

    try:
        return _joined(matches(), "[No matches]")
    except TimeoutError:
        raise Error("The pattern takes too long to match. Use a simpler one.") from None


def _matching(
    workspace: Workspace, folder: Path, glob: str, recursive: bool, check: Callable[[], None]
) -> Iterator[Path]:
    spec = GitIgnoreSpec.from_lines([glob.removeprefix("./")])
    for path in workspace.entries(folder, recursive):
        check()
        if not glob or spec.match_file(path.relative_to(folder)):
            yield path


def _cut(line: str, most: int) -> str:
    return line if len(line) <= most else f"{line[:most]}[{len(line) - most:,} more characters]"


def _bounded(lines: Iterable[str]) -> tuple[list[str], bool]:
    """The first lines that fit in a result, and whether there were more."""
    kept: list[str] = []
    room = MAX_CHARACTERS
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            return kept, True
        kept.append(line)
    return kept, False


def _joined(lines: Iterable[str], if_none: str) -> str:
    kept, more = _bounded(lines)
    return "\n".join(kept + ["[There are more. Narrow the path or the pattern]"] * more) or if_none
