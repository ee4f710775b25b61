"""Anthropic's Messages."""

from __future__ import annotations

from typing import Any

from ..refusal import Refusal
from .base import Call, Ending, Json, Kind, Writer

_TYPES = {"reasoning": "thinking", "text": "text"}
_REASONS = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}


class MessagesWriter(Writer):
    id_prefix = "msg_"

    def fail(self, refusal: Refusal) -> None:
        self._emit(refusal.body(), "error")

    def _start(self) -> None:
        self._blocks: list[Json] = []
        self._event("message_start", message=self._message(stop_reason=None, stop_sequence=None))

    def _keep_alive(self) -> None:
        self._event("ping")

    def _open_block(self, kind: Kind) -> None:
        unsigned = {"signature": ""} if kind == "reasoning" else {}
        self._add({"type": _TYPES[kind], _TYPES[kind]: "", **unsigned})

    def _delta(self, kind: Kind, text: str) -> None:
        self._in_block("delta", delta={"type": f"{_TYPES[kind]}_delta", _TYPES[kind]: text})

    def _close_block(self, kind: Kind, text: str, ending: Ending) -> None:
        self._blocks[-1][_TYPES[kind]] = text
        if kind == "reasoning":
            # Clients drop reasoning that has no signature. Nothing checks it.
            self._blocks[-1]["signature"] = self._id
            self._in_block("delta", delta={"type": "signature_delta", "signature": self._id})
        self._in_block("stop")

    def _call(self, call: Call) -> None:
        self._add({"type": "tool_use", "id": call.id, "name": call.tool.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments or {}
        self._in_block("delta", delta={"type": "input_json_delta", "partial_json": call.json})
        self._in_block("stop")

    def _end(self, ending: Ending, stop_string: str | None) -> Json:
        why = {"stop_reason": _REASONS[ending], "stop_sequence": stop_string}
        message = self._message(**why) | {"timings": self._usage.timings.json()}
        # All the counts come again: a stream that opened early did not know what was cached.
        self._event("message_delta", delta=why, usage=message["usage"], timings=message["timings"])
        self._event("message_stop")
        return message

    def _message(self, **why: str | None) -> Json:
        usage = self._usage
        counts = {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.generated,
            "service_tier": "standard",
        }
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._blocks, **why, "usage": counts}

    def _add(self, block: Json) -> None:
        self._blocks.append(block)
        self._in_block("start", content_block=block)

    def _in_block(self, step: str, **fields: Any) -> None:
        self._event(f"content_block_{step}", index=len(self._blocks) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit({"type": kind, **fields}, kind)
