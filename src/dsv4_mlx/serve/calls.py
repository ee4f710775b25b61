"""Filters the model's output before deepseek-recipe parses tool calls out of it.

That parser trusts its text: it takes a call that was cut short for a whole one, and copies names
and values into JSON unchecked. So it is given only well-formed tags, which are written here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from deepseek_recipe import SpecialTokens

from ..text.arguments import NOT_JSON, from_json
from ..text.messages import Control, to_json
from ..text.releases import DSML, END_THINK

# The parser is told to look for two Unicode noncharacters, which stand in for the real tokens.
# A reply that quotes `</think>` or a call from some file therefore stays text.
_DSML, _END_THINK = "\ufdd0", "\ufdd1"
SPECIAL_TOKENS = SpecialTokens(dsml=_DSML, thinking_end=_END_THINK)
_STAND_INS = {DSML: _DSML, END_THINK: _END_THINK}
_SPELLED = str.maketrans({stand_in: mark for mark, stand_in in _STAND_INS.items()})
_NOT_FORGED = dict.fromkeys(_SPELLED, "\ufffd")

_START = re.compile(rf"</?(?:{_DSML}|\Z)")
_TAG = re.compile(
    rf"<(?P<closing>/?){_DSML} ?(?P<kind>(?:tool_)?calls|invoke|parameter)"
    r'(?:\s+name="(?P<name>[^"]*)")?(?:\s+string="(?P<string>true|false)")?\s*>'
)
_LONGEST_TAG = 400


def respell(text: str) -> str:
    """Replace stand-ins that turned out to be content with their tokens' text."""
    return text.translate(_SPELLED)


class ToolCallFilter:
    """Rewrites a reply's tool-call tags. The result does not depend on how the text is chunked.

    Args:
        tools: Whether calls are expected. If not, their tags are text.
        single: Whether the reply ends with its first call.
    """

    def __init__(self, tools: bool, single: bool) -> None:
        self._tools, self._single = tools, single
        self._pending = ""
        self._complete_calls = 0
        self._in_block = self._in_call = self._in_value = False
        self._json: list[str] | None = None
        """A parameter's value, buffered until it is complete and can be checked as JSON."""

    @property
    def done(self) -> bool:
        """The one call that was allowed is complete."""
        return self._single and self._complete_calls > 0

    @property
    def cut_short(self) -> bool:
        return self._in_call or (self._in_block and not self._complete_calls)

    def feed(self, pieces: Iterable[str], last: bool = False) -> str:
        text = self._pending + "".join(
            _STAND_INS.get(piece, piece)
            if isinstance(piece, Control)
            else piece.translate(_NOT_FORGED)
            for piece in pieces
        )
        out, at = [], 0
        while self._tools and not self.done and (start := _START.search(text, at)):
            out.append(self._text(text[at : start.start()]))
            at = start.start()
            if tag := _TAG.match(text, at, at + _LONGEST_TAG):
                out.append(self._tag(tag))
                at = tag.end()
            elif ">" in text[at : at + _LONGEST_TAG] or len(text) - at >= _LONGEST_TAG:
                out.append(self._text("<"))
                at += 1
            elif not last:
                self._pending = text[at:]
                return "".join(out)
            elif _DSML in start[0]:
                self._in_block, at = True, len(text)
            else:
                break
        self._pending = ""
        return "".join(out) + ("" if self.done else self._text(text[at:]))

    def _text(self, text: str) -> str:
        if self._json is not None:
            self._json.append(respell(text))
        elif self._in_value:
            return respell(text)
        elif not self._in_block:
            return text.replace(_DSML, DSML)
        return ""

    def _tag(self, tag: re.Match[str]) -> str:
        kind, name = tag["kind"], tag["name"]
        if tag["closing"]:
            if not self._in_block:
                return self._text(tag[0])
            # Models leave closing tags out, so an outer one closes the inner ones too.
            out = self._end_value()
            if self._in_call and kind != "parameter":
                self._in_call, self._complete_calls = False, self._complete_calls + 1
                out += f"</{_DSML}invoke>\n"
            return out
        if kind == "parameter" and self._in_call and not self._in_value and name is not None:
            self._in_value, self._json = True, None if tag["string"] == "true" else []
            is_text = to_json(self._json is None)
            return f'<{_DSML}parameter name={to_json(respell(name))} string="{is_text}">'
        if self._in_call or kind == "parameter" or (kind == "invoke" and not name):
            return self._text(tag[0])
        # The block is never closed, so that the calls of a second one count too.
        out = "" if self._in_block else f"<{_DSML}tool_calls>\n"
        self._in_block, self._in_call = True, kind == "invoke"
        return out + (f'<{_DSML}invoke name="{respell(name)}">\n' if self._in_call else "")

    def _end_value(self) -> str:
        """A value that should be JSON but is invalid is passed on as a string for the tool."""
        if not self._in_value:
            return ""
        value = "".join(self._json or ())
        if self._json is not None and from_json(value) is NOT_JSON:
            value = to_json(value)
        self._in_value, self._json = False, None
        return f"{value}</{_DSML}parameter>\n"
