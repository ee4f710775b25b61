"""Turns generated tokens into pieces of text, and decides where the reply ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import Error
from ..text.decoding import Detokenizer


@dataclass(frozen=True)
class Piece:
    """A part of a reply."""

    text: str
    """Empty while a character is incomplete or a stop string may be starting."""
    tokens: list[int]
    """The ids that are new in this piece. An end-of-sequence token is among them, with no text."""
    finish_reason: Literal["stop", "length"] | None = None
    stop_string: str | None = None


class Reply:
    def __init__(self, tokenizer: Any, stop: str | Sequence[str], limit: int) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise Error(f"stop is {stop!r:.80}. Pass a list of strings, none of them empty.")
        if stops and tokenizer is None:
            raise Error("Stop strings need a tokenizer. Give the Session one.")
        self.left = limit
        self._stops = list(stops)
        self._ends = set() if tokenizer is None else set(tokenizer.eos_token_ids)
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer)
        self._held = ""
        """Text that is not sent yet, since it may be the start of a stop string."""

    def add(self, tokens: Sequence[int]) -> Piece:
        """The piece for `tokens`, or for those of them that come before the reply's end."""
        for count, token in enumerate(tokens, 1):
            self.left -= 1
            ended = token in self._ends
            if self._detokenizer and not ended:
                self._held += self._detokenizer.add(token)
            if self._detokenizer and (ended or not self.left):
                self._held += self._detokenizer.flush()
            found = [(self._held.find(s), len(s), s) for s in self._stops if s in self._held]
            if found:
                at, _, stop = min(found)
                return Piece(self._held[:at], list(tokens[:count]), "stop", stop)
            if ended or not self.left:
                return Piece(self._held, list(tokens[:count]), "stop" if ended else "length")
        safe = min((_start_of(stop, self._held) for stop in self._stops), default=len(self._held))
        text, self._held = self._held[:safe], self._held[safe:]
        return Piece(text, list(tokens))


def _start_of(stop: str, text: str) -> int:
    """The first place from which `text` could grow into `stop`."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
