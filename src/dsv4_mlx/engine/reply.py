"""Turns generated tokens into pieces of text, and decides where the reply ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import Error
from ..text.decoding import Detokenizer
from ..text.stops import StopStrings
from .logprobs import Logprob


@dataclass(frozen=True)
class Piece:
    """A part of a reply."""

    text: str
    """Empty while a character is incomplete or a stop string may be starting."""
    tokens: list[int]
    """The ids that are new in this piece. An end-of-sequence token is among them, with no text."""
    finish_reason: Literal["stop", "length"] | None = None
    stop_string: str | None = None
    logprobs: list[Logprob] | None = None
    """One for each of `tokens`, if they were asked for."""


class Reply:
    def __init__(self, tokenizer: Any, stop: str | Sequence[str], limit: int) -> None:
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise Error(f"stop is {stop!r:.80}. Pass a list of strings, none of them empty.")
        if stops and tokenizer is None:
            raise Error("Stop strings need a tokenizer. Give the Session one.")
        self.left = limit
        """How many more tokens it may have."""
        self._stops = StopStrings(stops)
        self._ends = set() if tokenizer is None else set(tokenizer.eos_token_ids)
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer)

    def ends_with(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these further tokens would end it, stop strings aside."""
        return len(tokens) >= self.left or tokens[-1] in self._ends

    def add(self, tokens: Sequence[int]) -> Piece:
        """The piece for `tokens`, or for those of them that come before the reply's end."""
        text = ""
        for count, token in enumerate(tokens, 1):
            self.left -= 1
            ended = token in self._ends
            last = ended or not self.left
            if self._detokenizer:
                new = "" if ended else self._detokenizer.add(token)
                text += self._stops.feed(new + (self._detokenizer.flush() if last else ""), last)
            if last or self._stops.found:
                stopped = ended or self._stops.found
                reason: Literal["stop", "length"] = "stop" if stopped else "length"
                return Piece(text, list(tokens[:count]), reason, self._stops.found)
        return Piece(text, list(tokens))
