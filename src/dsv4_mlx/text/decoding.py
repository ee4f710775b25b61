"""Generated ids as text, with the format's marks told apart from text that merely spells them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .messages import Control
from .releases import DSML, END_THINK

_MOST_HELD = 64
"""Tokens. Text in which none of so many ends on a whole character is bad bytes."""


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._marks = {self._backend.token_to_id(mark): mark for mark in (END_THINK, DSML)}
        self._ends = set(tokenizer.eos_token_ids)
        self._held: list[int] = []

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Plain strings of whole characters, and a `Control` for each mark."""
        for token in tokens:
            if token in self._marks:
                yield self.flush()
                yield Control(self._marks[token])
            elif token not in self._ends:
                self._held.append(token)
                if not self._text().endswith("\ufffd") or len(self._held) >= _MOST_HELD:
                    yield self.flush()

    def flush(self) -> str:
        text, self._held = self._text(), []
        return text

    def _text(self) -> str:
        return self._backend.decode(self._held, skip_special_tokens=False)
