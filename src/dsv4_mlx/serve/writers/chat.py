"""OpenAI's Chat Completions, with DeepSeek's `reasoning_content`."""

from __future__ import annotations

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

    def _end(self, ending: Ending, stop_string: str | None) -> Json:
        reason, usage = _REASONS.get(ending, "stop"), self._usage
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            "prompt_cache_hit_tokens": usage.cached,
            "prompt_cache_miss_tokens": usage.prompt - usage.cached,
        }
        self._chunk(self._no_text() | {"content": ""}, reason, counts)
        if self._stream:
            self._unsent.append(event("[DONE]"))
        return self._completion("chat.completion", {"message": self._message}, reason, counts)

    def _no_text(self) -> Json:
        return {"content": None} | ({"reasoning_content": None} if self._thinking else {})

    def _chunk(self, delta: Json, reason: str | None = None, usage: Json | None = None) -> None:
        self._emit(self._completion("chat.completion.chunk", {"delta": delta}, reason, usage))

    def _completion(self, kind: str, said: Json, reason: str | None, usage: Json | None) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "system_fingerprint": None,
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": reason}],
            "usage": usage,
        }
