"""The state of a conversation, and its JSON. docs/agent.md describes the format.

Files outlive the code that wrote them: any change here needs a new `VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from ..errors import Error
from ..text import releases

VERSION = 1


@dataclass
class Conversation:
    folder: str
    """The working folder."""
    release: str
    thinking: bool
    tokens: list[int]
    """Everything up to the end of the latest reply. Only compaction ever takes from it."""
    head: int
    """How many of them are the system prompt."""
    digest: str = ""
    """Of the text of `tokens`, which would differ under another tokenizer."""
    request: str = ""
    """The latest message of the user's that is in `tokens`."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """Those of the latest reply that have no result yet, as `name`, `arguments` and `error`."""
    started: bool = False
    """Whether the first of them has begun to write or to run."""
    results: list[str] = field(default_factory=list)
    """These, the agent's `notes` and the user's `message` make up the next turn."""
    notes: list[str] = field(default_factory=list)
    message: str = ""
    working: bool = False
    """Whether the agent goes on by itself, rather than waiting for the user."""

    def to_json(self) -> bytes:
        return json.dumps({"version": VERSION, **vars(self)}).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes) -> Conversation:
        saved = json.loads(data)
        if not isinstance(saved, dict) or "version" not in saved:
            raise ValueError("it has no version")
        if (version := saved.pop("version")) != VERSION:
            raise ValueError(f"it has version {version!r:.20}, which needs a newer dsv4")
        for name, blank in vars(cls("", "", False, [], 0)).items():
            if type(saved.get(name)) is not type(blank):
                raise ValueError(f"its {name} is missing or damaged")
        self = cls(**saved)
        releases.named(self.release)
        if not (
            0 < self.head <= len(self.tokens)
            and all(type(token) is int and 0 <= token < 2**31 for token in self.tokens)
            and all(isinstance(text, str) for text in self.results + self.notes)
            and all(_is_call(call) for call in self.calls)
        ):
            raise ValueError("it is damaged")
        return self

    def require_readable_by(self, tokenizer: Any, release: releases.Release) -> None:
        same_tags = releases.named(self.release).calls == release.calls
        if not same_tags or digest_of(tokenizer, self.tokens) != self.digest:
            raise Error(
                f"This conversation's token ids are those of another tokenizer or chat format "
                f"({self.release}). Resume it with the --model that began it."
            )


def digest_of(tokenizer: Any, tokens: Sequence[int]) -> str:
    text = tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _is_call(call: object) -> bool:
    match call:
        case {"name": str(), "arguments": dict(), "error": str() | None, **others}:
            return not others
    return False
