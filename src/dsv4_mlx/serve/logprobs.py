"""Log probabilities in the shapes of OpenAI's APIs."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import Any

from ..engine.grammar import vocabulary_of
from ..engine.logprobs import Logprob

Json = dict[str, Any]


class Spelling:
    """Spells single tokens, which may hold only a part of a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._added = {number: token.content.encode() for number, token in added.items()}

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token]
        # A model's head may be padded past its tokenizer.
        return self._vocabulary.decode_bytes([token] * (token < self._vocabulary.vocab_size))

    def name_of(self, token: int) -> str:
        """Its text, or else its bytes as OpenAI writes them, which keeps the names distinct."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def entry(self, score: Logprob) -> Json:
        """For Chat Completions and Responses."""
        top = [self._described(*alternative) for alternative in score.top.items()]
        return self._described(score.token, score.logprob) | {"top_logprobs": top}

    def _described(self, token: int, logprob: float) -> Json:
        return {"token": self.name_of(token), "logprob": logprob, "bytes": [*self.bytes_of(token)]}


class Columns:
    """For Completions, which has one list for each field."""

    _FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, spelling: Spelling) -> None:
        self._spelling, self._offset = spelling, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[Any, ...]] = []

    def add(self, scores: Iterable[Logprob]) -> None:
        for score in scores:
            # The chosen token is always among the alternatives, as in OpenAI's API.
            top = score.top | {score.token: score.logprob}
            named = {self._spelling.name_of(token): value for token, value in top.items()}
            self.add_token(score.token, score.logprob, named)

    def add_token(self, token: int, logprob: float | None = None, top: Json | None = None) -> None:
        self._rows.append((self._spelling.name_of(token), logprob, top, self._offset))
        self._offset += len(self._characters.decode(self._spelling.bytes_of(token)))

    def take(self) -> Json:
        """Those that were added since the last call."""
        rows, self._rows = self._rows, []
        return {name: [row[n] for row in rows] for n, name in enumerate(self._FIELDS)}
