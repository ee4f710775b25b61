"""Splits a reply, as it arrives, into text and the tags of reasoning and of tool calls."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .messages import Control
from .releases import DSML, END_THINK, THINK

# Decoded text never holds a lone surrogate, so these stand for the real tokens while it is
# searched. Text that only spells a token stays text.
_STAND_INS = {DSML: "\ud800", THINK: "\ud801", END_THINK: "\ud802"}
_SPELLED = str.maketrans({stand_in: token for token, stand_in in _STAND_INS.items()})
_NOT_FORGED = dict.fromkeys(_SPELLED, "\ufffd")

_NAMES = ("parameter", "invoke", "tool_calls", "function_calls")
_BODY = "[^<>\n\ud801\ud802]{0,400}"
_TAG = re.compile(
    "(?P<think>[\ud801\ud802])"
    f"|<(?P<slash>/?)(?P<mark>\ud800|(?=(?:{'|'.join(_NAMES)})\\b))(?P<body>{_BODY})(?P<end>>?)"
)
_PREFIXES = "|".join(name[:n] for name in _NAMES for n in range(len(name)))
_UNFINISHED = re.compile(f"</?(?:{_PREFIXES})\\Z")
_WORD = re.compile(r"[\s/｜|]*(\w*)")
_ATTRIBUTE = re.compile(r"""\b(name|string)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"'/]+))""")


@dataclass(frozen=True)
class Tag:
    text: str
    """As it was written."""
    kind: str
    """`think`, `calls`, `invoke`, `parameter`, or `broken` for one that cannot be read."""
    closing: bool
    marked: bool = True
    """It has its control token. A tag without one is text, except inside a call."""
    name: str | None = None
    string: str | None = None
    empty: bool = False
    """It closes itself, as `<invoke name="finish"/>` does."""

    def __str__(self) -> str:
        return self.text


Item = str | Tag


def opens(item: Item | None, *kinds: str) -> bool:
    return isinstance(item, Tag) and not item.closing and item.kind in kinds


def closes(item: Item | None, *kinds: str) -> bool:
    return isinstance(item, Tag) and item.closing and item.kind in kinds


class Lexer:
    """The tags do not depend on how the text is split. At most one tag's length is held back."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, pieces: Iterable[str], last: bool = False) -> Iterator[Item]:
        text = self._held + "".join(
            _STAND_INS[piece] if isinstance(piece, Control) else piece.translate(_NOT_FORGED)
            for piece in pieces
        )
        at, end = 0, len(text)
        for match in _TAG.finditer(text):
            if match.end() == len(text) and not (last or match["think"] or match["end"]):
                end = match.start()
                break
            if match["think"] or match["mark"] or match["end"]:
                if at < match.start():
                    yield text[at : match.start()].translate(_SPELLED)
                yield _tag(match)
                at = match.end()
        else:
            if not last and (unfinished := _UNFINISHED.search(text, at)):
                end = unfinished.start()
        self._held = text[end:]
        if at < end:
            yield text[at:end].translate(_SPELLED)


def _tag(match: re.Match[str]) -> Tag:
    text = match[0].translate(_SPELLED)
    if match["think"]:
        return Tag(text, "think", text == END_THINK)
    body = match["body"].translate(_SPELLED).strip()
    start = _WORD.match(body)
    assert start is not None
    word, closing = start[1].lower(), bool(match["slash"]) or body.startswith("/")
    if "call" in word:
        kind = "calls"
    elif word.startswith("inv"):
        kind = "invoke"
    else:
        # The closer that models misspell is nearly always a parameter's.
        kind = "parameter" if closing or word.startswith("par") else "broken"
    if not match["end"] and (not closing or start.end() < len(body)):
        kind = "broken"
    found = [(m[1], m[2] or m[3] or m[4] or "") for m in _ATTRIBUTE.finditer(body)]
    given = dict(found)
    if len(given) < len(found):
        kind = "broken"
    marked, empty = bool(match["mark"]), body.endswith("/")
    return Tag(text, kind, closing, marked, given.get("name"), given.get("string"), empty)
