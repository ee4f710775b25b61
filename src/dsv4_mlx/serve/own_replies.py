"""Recognises the server's own replies, by their calls' ids, when a client sends them back.

Clients reorder arguments and fill in defaults, and the model need not space or split its text as
the chat format would. A reply that is rendered afresh can therefore miss the cache, though it
means the same.
"""

from __future__ import annotations

import re
import secrets
import string
import threading
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..text.arguments import Schema
from ..text.messages import Sampled
from .writers.base import Call

MAX_TOKENS = 2_000_000
"""Of all the replies that are remembered. Those that were sent back longest ago go first."""

_DIGITS = string.digits + string.ascii_lowercase
_LONGEST_ORDER = 18
"""Which keeps an id within OpenAI's 40 characters."""
_ID = re.compile(r"call_[0-9a-f]{16}_([0-9a-z]*)")


def call_id(arguments: Mapping[str, Any], schema: Schema) -> str:
    """It ends with each argument's place in the schema, so that their order outlives a restart."""
    digits = dict(zip(schema.properties, _DIGITS, strict=False))
    fits = len(arguments) <= _LONGEST_ORDER and arguments.keys() <= digits.keys()
    order = "_" + "".join(digits[name] for name in arguments) if fits else ""
    return f"call_{secrets.token_hex(8)}{order}"


@dataclass(frozen=True)
class _Reply:
    sampled: Sampled
    words: int
    """A hash of its reasoning and its text."""
    calls: list[dict[str, Any]]


class OwnReplies:
    def __init__(self) -> None:
        self._replies: dict[str, _Reply] = {}
        """By the first call's id."""
        self._tokens = 0
        self._lock = threading.Lock()

    def remember(
        self, tokens: Sequence[int], thinking: bool, reasoning: str, text: str, calls: list[Call]
    ) -> None:
        sampled = Sampled()
        sampled.ids, sampled.thinking = array("i", tokens), thinking
        made = [{"id": c.id, "name": c.tool.name, "arguments": c.arguments} for c in calls]
        with self._lock:
            self._replies[calls[0].id] = _Reply(sampled, _hash(reasoning, text), made)
            self._tokens += len(tokens)
            while self._tokens > MAX_TOKENS:
                self._tokens -= len(self._replies.pop(next(iter(self._replies))).sampled.ids)

    def restore(self, message: dict[str, Any], schemas: Mapping[str, Schema]) -> None:
        """Make an assistant's message what the model wrote, as far as that means the same."""
        calls = message["tool_calls"]
        with self._lock:
            if reply := self._replies.pop(calls[0]["id"], None):
                self._replies[calls[0]["id"]] = reply
        written = {call["id"]: list(call["arguments"]) for call in reply.calls} if reply else {}
        for call in calls:
            schema, given = schemas.get(call["name"]) or Schema(None), call["arguments"]
            names = written[call["id"]] if call["id"] in written else _order(call["id"], schema)
            if names is None or not isinstance(given, dict) or not given.keys() >= set(names):
                continue
            if all(schema.is_default(name, given[name]) for name in given.keys() - set(names)):
                call["arguments"] = {name: given[name] for name in names}
        reasoning, text = (
            "".join(part["text"] for part in message[name])
            for name in ("reasoning_content", "content")
        )
        if reply and reply.calls == calls and reply.words == _hash(reasoning, text):
            message["sampled"] = reply.sampled


def _order(call_id: str, schema: Schema) -> list[str] | None:
    names = dict(zip(_DIGITS, schema.properties, strict=False))
    if (match := _ID.fullmatch(call_id)) and set(match[1]) <= names.keys():
        return [names[digit] for digit in match[1]]
    return None


def _hash(*texts: str) -> int:
    """Without white space, which clients trim, and add between blocks."""
    return hash(tuple("".join(text.split()) for text in texts))
