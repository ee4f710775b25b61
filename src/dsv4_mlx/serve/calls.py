"""The model's output on its way to deepseek-recipe's parser.

That parser reads text, takes a call that was cut short for a whole one, and copies a value into
JSON unchecked. This stands in front of it and sees to all three.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from deepseek_recipe import SpecialTokens

from ..text.messages import Control, to_json
from ..text.releases import DSML, END_THINK
from ..text.template import is_json

# The parser is told to look for two noncharacters, which only the real tokens are turned into.
# A reply that quotes `</think>` or a call from some file therefore stays text.
_STAND_INS = {DSML: "\ufdd0", END_THINK: "\ufdd1"}
_NOT_FORGED = str.maketrans(dict.fromkeys(_STAND_INS.values(), "\ufffd"))
SPECIAL_TOKENS = SpecialTokens(dsml=_STAND_INS[DSML], thinking_end=_STAND_INS[END_THINK])

_TAG = re.compile(r' ?(?P<name>\w+)(?:"[^"]*"|[^">])*>')
_LONGEST_TAG = 1000


def respell(text: str) -> str:
    """A mark that the parser passed on as content, under its own name again."""
    for mark, stand_in in _STAND_INS.items():
        text = text.replace(stand_in, mark)
    return text


class CallWatch:
    """Follows the tags of a reply. The result does not depend on how the text is split."""

    def __init__(self, single: bool) -> None:
        self._single = single
        self._tag: str | None = None
        self._closing = False
        self._tail = ""
        self._value: list[str] | None = None
        self._whole = 0
        self._in_block = self._in_call = False

    @property
    def done(self) -> bool:
        """The one call that was allowed is complete."""
        return self._single and self._whole > 0

    @property
    def cut_short(self) -> bool:
        return self._in_call or (self._in_block and not self._whole)

    def feed(self, pieces: Iterable[str]) -> str:
        out = []
        for piece in pieces:
            if self.done:
                break
            if not isinstance(piece, Control):
                out.append(self._text(piece.translate(_NOT_FORGED)))
            elif piece == DSML:
                out += self._release(), _STAND_INS[DSML]
                self._tag, self._closing, self._tail = "", self._tail == "</", ""
            else:
                out.append(self._text(END_THINK if self._in_call else _STAND_INS[END_THINK]))
        return "".join(out)

    def _text(self, text: str) -> str:
        self._tail = (self._tail + text)[-2:]
        if self._value is not None:
            self._value.append(text)
            return ""
        if self._tag is None:
            return text
        start, self._tag = len(self._tag), self._tag + text
        if not (tag := _TAG.match(self._tag, 0, _LONGEST_TAG)):
            self._tag = self._tag if len(self._tag) < _LONGEST_TAG else None
            return text
        self._tag, cut = None, tag.end() - start
        if tag["name"] == "invoke" and self._in_block:
            self._whole += self._closing and self._in_call
            self._in_call = not self._closing
        elif tag["name"] in ("calls", "tool_calls"):
            self._in_block = not self._closing
        elif self._in_call and not self._closing and tag[0].endswith('string="false">'):
            self._value = [text[cut:]]
            return text[:cut]
        return text[:cut] if self.done else text

    def _release(self) -> str:
        """A value that should be JSON and is not goes on as a string, for the tool to judge."""
        if self._value is None:
            return ""
        held, self._value = "".join(self._value), None
        value = held.removesuffix("</")
        return (value if is_json(value) else to_json(value)) + held[len(value) :]
