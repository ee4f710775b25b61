"""Reads tool calls from the tags of a finished reply, repairing what has only one meaning.

The format has no escapes, so a tag inside a value may be quoted text, or a sign that the value's
closer was left out. Only what follows can tell, which is why calls are read at the reply's end.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .arguments import Schema, from_json
from .releases import DSML
from .tags import Item, Tag, closes, opens

BEFORE_A_QUOTE = " \t`'\"("
"""In the middle of a line, a tag that follows one of these is being talked about."""
_MISSPELT_CLOSER = re.compile(r"</[\s|｜]*(?:DSML[\s|｜]*)?para?m(?:[ae]?t\w*)?\s*>?\s*\Z", re.I)


@dataclass(frozen=True)
class ToolCall:
    name: str
    """Empty if it could not be read. It need not be one of the tools."""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why the call must not be run, in words that the model can act on. It has no arguments."""
    cut_short: bool = False
    """The error is that the reply ended inside the call."""


class _Unreadable(Exception):
    def __init__(self, reason: str, cut_short: bool = False) -> None:
        self.reason, self.cut_short = reason, cut_short


def _cut_short() -> _Unreadable:
    return _Unreadable("the reply ended before the call was closed", cut_short=True)


class CallReader:
    """`items` has no two strings in a row. Reading all of it takes time linear in its length."""

    def __init__(self, items: Sequence[Item], schemas: Mapping[str, Schema]) -> None:
        self._ends_in_tag = bool(items) and str(items[-1]).strip() in ("<", "</")
        """The reply was cut at the very start of a tag, which is therefore no text."""
        self._items, self._schemas = [*items[:-1], "\n"] if self._ends_in_tag else items, schemas
        self._marked_ends, self._any_ends = self._value_ends(True), self._value_ends(False)
        self._at, self._name, self._repaired = 0, "", False

    def read(self, start: int) -> tuple[list[ToolCall], int]:
        """The calls that follow one another from `start`, and the index that reading reached.

        A call with an error is the last: what comes after it may be part of one of its values.
        """
        calls: list[ToolCall] = []
        self._at, self._name, in_block = start, "", False
        try:
            while isinstance(tag := self._item(at := self._skip(self._at)), Tag):
                is_markup = tag.marked or tag.closing or in_block or at == start
                if tag.kind == "think" or not is_markup:
                    break
                self._at = at + 1
                if tag.kind == "calls":
                    in_block = not (tag.closing or tag.empty)
                elif opens(tag, "invoke"):
                    calls.append(self._invoke(tag))
                elif opens(tag, "parameter"):
                    self._name = calls.pop().name if calls else ""
                    raise _Unreadable("a parameter stands outside any invoke tag")
                elif tag.kind == "broken" and not tag.closing:
                    self._name = ""
                    raise self._unexpected(at)
            if tag is None and self._ends_in_tag:
                self._at = at
            if in_block and not calls and tag is None:
                raise _cut_short()
            if calls and self._closed_again():
                calls.pop()
                raise _Unreadable("it is not clear where its last value ends")
        except _Unreadable as fault:
            subject = f"The call of {self._name:.80}" if self._name else "A tool call"
            error = f"{subject} was not run: {fault.reason}. Write it again, with every tag closed."
            calls.append(ToolCall(self._name, {}, error, fault.cut_short))
        return calls, self._at

    def _invoke(self, opener: Tag) -> ToolCall:
        self._name, self._repaired = (opener.name or "").strip(), False
        if not self._name:
            raise _Unreadable("its invoke tag has no name")
        known = self._schemas.get(self._name)
        schema = known or Schema(None)
        arguments: dict[str, Any] = {}
        swallowed: list[str | None] = []
        while not opener.empty:
            item = self._item(at := self._skip(self._at))
            if self._is_last_and_broken(at):
                raise self._unexpected(at)
            if opens(item, "invoke", "calls") or closes(item, "calls"):
                self._repaired = True
                break
            self._at = at + 1
            if closes(item, "invoke"):
                break
            if isinstance(item, Tag) and opens(item, "parameter"):
                if item.name is None:
                    raise _Unreadable("a parameter has no name")
                text = "" if item.empty else self._value(at, item, schema, swallowed)
                value = schema.value(item.name, text, item.string)
                if arguments.setdefault(item.name, value) != value:
                    raise _Unreadable(f"it has two values for {item.name:.80}")
            elif isinstance(item, str) and item.lstrip().startswith("{") and not arguments:
                arguments = schema.typed(self._json_body(at))
            elif not closes(item, "parameter"):
                raise self._unexpected(at)
        for name in swallowed:
            if name not in arguments and (name in schema.properties or not schema.properties):
                raise _Unreadable(
                    f"{name!s:.80} may be a parameter, or part of the value before it"
                )
        return ToolCall(self._name, schema.unwrapped(arguments) if known else arguments)

    def _json_body(self, start: int) -> dict[str, Any]:
        self._at = end = self._next_marked(start)
        if end == len(self._items):
            raise _cut_short()
        if not isinstance(body := from_json(self._text(start, end)), dict):
            raise _Unreadable("its body is neither parameters nor one JSON object")
        return body

    def _value(self, start: int, opener: Tag, schema: Schema, swallowed: list[str | None]) -> str:
        """Adds to `swallowed` the name of a parameter in the value that may own its closer."""
        end = self._marked_ends.get(start) if opener.marked else None
        marked_only = end is not None
        if end is None:
            self._repaired, end = True, self._any_ends.get(start)
        if end is None:
            return self._unclosed_value(start, opener, schema)
        self._at = end + 1
        tags = [(n, tag) for n in range(start + 1, end) if isinstance(tag := self._items[n], Tag)]
        inner = [n for n, tag in tags if tag.kind != "think" and (tag.marked or not marked_only)]
        if inner and not self._are_quoted(inner, end):
            raise _Unreadable(f"it is not clear where the value of {opener.name:.80} ends")
        parameters = [tag for _, tag in tags if tag.kind == "parameter"]
        if parameters and not parameters[-1].closing and parameters[-1].name:
            swallowed.append(parameters[-1].name)
        return self._text(start + 1, end)

    def _are_quoted(self, inner: list[int], end: int) -> bool:
        """Whether the tags inside a value can only be its text, and not the rest of the block."""
        if closes(self._item(self._skip(end + 1)), "parameter"):
            return False
        first = inner[0]
        shown = opens(self._items[first], "calls") or self._is_mentioned(first)
        depths = {"calls": 0, "invoke": 0, "parameter": 0}
        for at in inner:
            tag, after = self._items[at], self._item(at + 1)
            assert isinstance(tag, Tag)
            if self._is_mentioned(at) and not (tag.closing and depths.get(tag.kind)):
                continue
            if tag.kind == "broken" or (isinstance(after, str) and DSML in after):
                return False
            if not tag.closing:
                depths[tag.kind] += not tag.empty
            elif depths[tag.kind]:
                depths[tag.kind] -= 1
                shown = shown or isinstance(self._item(self._skip(at + 1)), str)
            elif isinstance(after, str) and after.partition("\n")[0].strip():
                shown = True
            else:
                return False
        return shown

    def _unclosed_value(self, start: int, opener: Tag, schema: Schema) -> str:
        """A value with no closer ends at the next tag, if that can only be the block going on."""
        self._at = end = start + 1 + isinstance(self._item(start + 1), str)
        text, tag = self._text(start + 1, end), self._item(end)
        kept = _without_closer(text, opener.name or "")
        if not isinstance(tag, Tag):
            raise _cut_short()
        if tag.closing:
            goes_on = tag.kind in ("invoke", "calls") and self._ends_value(end)
        else:
            named = tag.name in schema.properties or not schema.properties
            fits = tag.kind in ("invoke", "calls") or (tag.kind == "parameter" and named)
            goes_on = fits and tag.name != opener.name and kept != text
        if goes_on:
            return kept
        self._at = self._next_marked(end)
        if self._at == len(self._items) or self._is_last_and_broken(self._at):
            raise _cut_short()
        raise _Unreadable(f"the value of {opener.name:.80} is not closed")

    def _value_ends(self, marked_only: bool) -> dict[int, int]:
        """For each parameter's opener, the closer that balances it and that a tag follows."""
        ends: dict[int, int] = {}
        closers: list[int | None] = []
        for at in reversed(range(len(self._items))):
            tag = self._items[at]
            if not isinstance(tag, Tag) or tag.kind != "parameter" or marked_only > tag.marked:
                continue
            if tag.closing:
                closers.append(at if self._ends_value(at) else closers[-1] if closers else None)
            elif closers and not tag.empty:
                end = closers[-1] if self._is_mentioned(at) else closers.pop()
                if end is not None:
                    ends[at] = end
        return ends

    def _ends_value(self, at: int) -> bool:
        after = self._item(self._skip(at + 1))
        return after is None or (isinstance(after, Tag) and after.kind != "think")

    def _is_mentioned(self, at: int) -> bool:
        before = self._item(at - 1) if at else None
        if not isinstance(before, str):
            return False
        return before[-1] in BEFORE_A_QUOTE and bool(before.rpartition("\n")[2].strip())

    def _closed_again(self) -> bool:
        """Text and then a closer: the calls seemed to end, but perhaps inside a value."""
        at = self._next_marked(self._at)
        kinds = ("parameter", "invoke") if self._repaired else ("parameter",)
        return closes(self._item(at), *kinds) and self._ends_value(at)

    def _unexpected(self, at: int) -> _Unreadable:
        self._at = min(at + 1, len(self._items))
        rest = self._text(at, at + 1).strip() if at >= len(self._items) - 1 else None
        if rest in ("", "<", "</") or self._is_last_and_broken(at):
            return _cut_short()
        return _Unreadable(f"{str(self._items[at]).strip()!r:.60} stands where a tag should")

    def _is_last_and_broken(self, at: int) -> bool:
        tag = self._items[at] if at == len(self._items) - 1 else None
        return isinstance(tag, Tag) and not tag.text.endswith(">")

    def _item(self, at: int) -> Item | None:
        return self._items[at] if at < len(self._items) else None

    def _skip(self, at: int) -> int:
        """Past white space."""
        item = self._item(at)
        return at + (isinstance(item, str) and item.isspace())

    def _next_marked(self, at: int) -> int:
        while (item := self._item(at)) is not None:
            if isinstance(item, Tag) and item.marked and item.kind != "think":
                break
            at += 1
        return at

    def _text(self, start: int, end: int) -> str:
        return "".join(map(str, self._items[start:end]))


def _without_closer(text: str, name: str) -> str:
    """Without what stands for the closer: a misspelt one, the parameter's name, or a new line."""
    if misspelt := _MISSPELT_CLOSER.search(text, max(0, len(text) - 60)):
        return text[: misspelt.start()]
    if text.rstrip().endswith(f"</{name}>") and f"<{name}" not in text:
        return text.rstrip().removesuffix(f"</{name}>")
    return text.removesuffix("\n")
