"""Turns generated tokens into text as they arrive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .messages import Control
from .releases import DSML, END_THINK, THINK

_MAX_PENDING = 64
"""If none of this many tokens in a row ends a character, the bytes are taken as invalid UTF-8."""


class Detokenizer:
    """Holds tokens back until they end on a whole UTF-8 character.

    mlx-lm's streaming detokenizer is not used: it drops a reply's leading space, which matters
    when a text is continued.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be empty."""
        self._pending.append(token)
        text = self._tokenizer.decode(self._pending)
        if text.endswith("\ufffd") and len(self._pending) < _MAX_PENDING:
            return ""
        self._pending = []
        return text

    def flush(self) -> str:
        """The text held back, with U+FFFD for an incomplete character."""
        pending, self._pending = self._pending, []
        return self._tokenizer.decode(pending) if pending else ""


class Decoder(Detokenizer):
    """For chat replies: tells the think and DSML tokens from text that only spells them."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        id_of = tokenizer.backend_tokenizer.token_to_id
        self._controls = {id_of(token): Control(token) for token in (THINK, END_THINK, DSML)}
        self._eos = set(tokenizer.eos_token_ids)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Plain strings, and a `Control` for each of those three tokens. EOS tokens are skipped."""
        for token in tokens:
            if token in self._controls:
                yield self.flush()
                yield self._controls[token]
            elif token not in self._eos and (text := self.add(token)):
                yield text
