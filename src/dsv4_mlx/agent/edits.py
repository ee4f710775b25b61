"""Changes to a file's text, which keep its line ends and its byte order mark.

The model is shown neither, so it writes plain new lines whatever the file has.
"""

from __future__ import annotations

import difflib
import re
import statistics
from itertools import chain, repeat

from ..errors import Error

BOM = "\ufeff"
_LINE_END = re.compile(r"\r\n|(?<!\r)\n|\r(?!\n)")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\n|\r)|[^\r\n]+")
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What Python's `surrogateescape` makes of a byte that is not UTF-8."""


def lines_of(text: str) -> list[str]:
    """Numbered as editors and compilers number them: `splitlines` also breaks at a form feed."""
    return [line.rstrip("\r\n") for line in _LINE.findall(text.removeprefix(BOM))]


def edited(text: str, old: str, new: str, everywhere: bool) -> str:
    if not old:
        raise Error("old is empty. Give the text to replace, or use write for a whole file.")
    _require_same_encoding(text, old + new)
    pattern = re.compile(f"(?:{_LINE_END.pattern})".join(map(re.escape, _LINE_END.split(old))))
    if not (first := pattern.search(text)):
        raise Error("old is not in the file. Read it again, and copy the text with its spaces.")
    if not everywhere and pattern.search(text, first.start() + 1):
        raise Error("old is in the file more than once. Add lines around it, or set replace_all.")
    usual = _line_end(text)
    return pattern.sub(lambda found: _with_ends(new, _LINE_END.findall(found[0]), usual), text)


def rewritten(text: str, content: str) -> str:
    _require_same_encoding(text, content)
    content = _with_ends(content, [], _line_end(text))
    return BOM + content.removeprefix(BOM) if text.startswith(BOM) else content


def diff(before: str, after: str) -> list[str]:
    """The hunks of a unified diff. A line end is left on only if it is not the file's usual one."""
    if before.startswith(BOM) and after.startswith(BOM):
        before, after = before[1:], after[1:]
    shown, usual = [], _line_end(before)
    for line in list(difflib.unified_diff(_LINE.findall(before), _LINE.findall(after)))[2:]:
        shown.append(line.removesuffix(usual).removesuffix("\n"))
        if not line.endswith(("\n", "\r")):
            shown.append("\\ No newline at end of file")
    return shown


def _line_end(text: str) -> str:
    return statistics.mode(_LINE_END.findall(text) or ["\n"])


def _with_ends(text: str, ends: list[str], usual: str) -> str:
    """Its lines end with `ends` in turn, and then with `usual`, unless it spells its own ends."""
    following = chain(ends, repeat(usual))
    return text if "\r" in text else re.sub("\n", lambda _: next(following), text)


def _require_same_encoding(text: str, written: str) -> None:
    if not written.isascii() and _UNDECODED.search(text):
        raise Error(
            "The file is not UTF-8, so only ASCII text can be matched or written in it. "
            "Leave the other characters out of the change, or convert the file with iconv."
        )
