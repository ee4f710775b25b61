"""One reply of the model's, shown and parsed as it is generated."""

from __future__ import annotations

from typing import Any

from ..engine.reply import Piece
from ..text.decoding import Decoder
from ..text.replies import Content, Part, ReplyParser, ToolCall
from .tools import SCHEMAS
from .user import User


class Reply:
    """A `summary` is shown as reasoning is, since it is not an answer to the user."""

    def __init__(self, tokenizer: Any, user: User, thinking: bool, summary: bool = False) -> None:
        self.tokens: list[int] = []
        self.calls: list[ToolCall] = []
        self.answer = ""
        self.finish_reason: str | None = None
        self._decoder, self._parser = Decoder(tokenizer), ReplyParser(SCHEMAS, thinking=thinking)
        self._user, self._summary = user, summary
        self._unshown = 0

    def add(self, piece: Piece) -> None:
        self.tokens += piece.tokens
        self.finish_reason = piece.finish_reason
        if parts := self._parser.feed(self._decoder.decode(piece.tokens)):
            self._unshown = 0
            self._take(parts)
        else:
            self._unshown += len(piece.tokens)
            self._user.writing_call(self._unshown)

    def close(self) -> None:
        parts = self._parser.feed([self._decoder.flush()])
        parts += self._parser.finish(interrupted=self.finish_reason != "stop")
        self.calls = [part for part in parts if isinstance(part, ToolCall)]
        self._take(parts)
        self._user.end_reply()

    def _take(self, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, Content):
                self.answer += part.text
            if not isinstance(part, ToolCall):
                self._user.stream(part.text, self._summary or not isinstance(part, Content))
