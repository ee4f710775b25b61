"""OpenAI's Chat Completions, with DeepSeek's `reasoning_content`."""

from __future__ import annotations

from typing import Any

from ..exchange import event
from .base import Call, Ending, Json, Kind, Writer

_FIELDS = {"reasoning": "reasoning_content", "text": "content"}
_REASONS = {"calls": "tool_calls", "length": "length", "context": "length"}


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"

    def _start(self) -> None:
        self._message: Json = {"role": "assistant", "content": ""}
        if self._thinking:
            self._message["reasoning_content"] = ""
        self._chunk(self._message | ({"content": None} if self._thinking else {}))

    def _keep_alive(self) -> None:
        self._chunk({})

    def _open_block(self, kind: Kind) -> None:
        self._message.setdefault(_FIELDS[kind], "")

    def _delta(self, kind: Kind, text: str) -> None:
        self._chunk(self._no_text() | {_FIELDS[kind]: text})

    def _close_block(self, kind: Kind, text: str, ending: Ending) -> None:
        self._message[_FIELDS[kind]] += text

    def _call(self, call: Call) -> None:
        calls = self._message.setdefault("tool_calls", [])
        kind, given = "function", {"arguments": call.json}
        if call.tool.kind == "custom":
            kind, given = "custom", {"input": call.text}
        called = {"name": call.tool.name, **given}
        calls.append({"index": len(calls), "id": call.id, "type": kind, kind: called})
        self._chunk({"tool_calls": calls[-1:]})

    def _end(self, ending: Ending, stop_string: str | None) -> Json | None:
        reason = _REASONS.get(ending, "stop")
        choice = self._choice({"message": self._message}, reason, scored=not self._stream)
        every = self._choices.end(choice)
        totals = self._choices.totals() if every else {}
        self._chunk(self._no_text() | {"content": ""}, reason, **totals)
        if every and self._stream:
            self._unsent.append(event("[DONE]"))
        return self._completion("chat.completion", every) | totals if every else None

    def _no_text(self) -> Json:
        return {"content": None} | ({"reasoning_content": None} if self._thinking else {})

    def _chunk(self, delta: Json, reason: str | None = None, **totals: Any) -> None:
        if self._stream:
            choice = self._choice({"delta": delta}, reason, scored=True)
            self._emit(self._completion("chat.completion.chunk", [choice]) | totals)

    def _choice(self, said: Json, reason: str | None, scored: bool) -> Json:
        scores = None
        if scored and (any(self._scores.values()) or (reason and self._body.get("logprobs"))):
            scores = {"content": self._take_scores("text"), "refusal": None}
            if self._thinking:
                scores["reasoning_content"] = self._take_scores("reasoning")
        return {"index": self._index, **said, "logprobs": scores, "finish_reason": reason}

    def _completion(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": None,
            "choices": choices,
            "usage": None,
        }
