"""OpenAI's Responses."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from ..readers.tools import TOOL_SEARCH
from ..refusal import Refusal
from .base import Call, Ending, Json, Kind, Writer

_PARTS = {"reasoning": "reasoning_text", "text": "output_text"}
_ECHOED: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "prompt_cache_retention": None,
    "reasoning": {"effort": None, "summary": None},
    "safety_identifier": None,
    "store": False,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}, "verbosity": None},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "truncation": "disabled",
    "user": None,
}
"""The settings that a response repeats from its request, and their defaults."""
_UNSET = (
    "completed_at",
    "content_filters",
    "error",
    "incomplete_details",
    "max_tool_calls",
    "moderation",
)


def _status(ending: Ending) -> str:
    return "incomplete" if ending in ("length", "context") else "completed"


def _part(kind: Kind, text: str, scores: Sequence[Json] = ()) -> Json:
    more: Json = {"annotations": [], "logprobs": scores} if kind == "text" else {}
    return {"type": _PARTS[kind], "text": text, **more}


class ResponsesWriter(Writer):
    id_prefix = "resp_"

    def fail(self, refusal: Refusal) -> None:
        self.start()
        code = "server_error" if refusal.status >= 500 else refusal.code or "invalid_prompt"
        error = {"code": code, "message": str(refusal)}
        self._event("failed", response=self._response("failed") | {"error": error})

    def _start(self) -> None:
        self._items: list[Json] = []
        self._events = 0
        self._event("created", response=self._response("in_progress"))
        self._keep_alive()

    def _keep_alive(self) -> None:
        self._event("in_progress", response=self._response("in_progress"))

    def _open_block(self, kind: Kind) -> None:
        self._block_scores: list[Json] = []
        if kind == "text":
            self._add("msg", type="message", role="assistant", phase="final_answer", content=[])
        else:
            # Clients that store nothing send reasoning back only if it has `encrypted_content`.
            self._add("rs", type="reasoning", content=[], summary=[], encrypted_content=self._id)
        self._in_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _delta(self, kind: Kind, text: str) -> None:
        self._block_scores += (scores := self._take_scores(kind))
        self._in_text(kind, "delta", scores, delta=text)

    def _close_block(self, kind: Kind, text: str, ending: Ending) -> None:
        scores = self._block_scores
        self._in_text(kind, "done", scores, text=text)
        self._in_item("content_part.done", content_index=0, part=_part(kind, text, scores))
        if kind == "text" and ending == "calls":
            self._items[-1]["phase"] = "commentary"
        self._finish(_status(ending), content=[_part(kind, text, scores)])

    def _call(self, call: Call) -> None:
        tool, status = call.tool, "incomplete" if call.arguments is None else "completed"
        if tool.kind == TOOL_SEARCH:
            search = {"type": "tool_search_call", "execution": "client", "call_id": call.id}
            self._add("tsc", **search, arguments={})
            return self._finish(status, arguments=call.arguments or {})
        kind, field, text = "function_call", "arguments", call.json
        if tool.kind == "custom":
            kind, field, text = "custom_tool_call", "input", call.text
        named = {"name": tool.own_name} | ({"namespace": tool.namespace} if tool.namespace else {})
        prefix = "ctc" if tool.kind == "custom" else "fc"
        self._add(prefix, type=kind, call_id=call.id, **named, **{field: ""})
        self._in_item(f"{kind}_{field}.delta", delta=text)
        self._in_item(f"{kind}_{field}.done", name=tool.own_name, **{field: text})
        self._finish(status, **{field: text})

    def _end(self, ending: Ending, stop_string: str | None) -> Json:
        status, usage = _status(ending), self._usage
        response = self._response(status)
        response["completed_at"] = int(time.time())
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        response["timings"] = usage.timings.json()
        self._event(status, response=response)
        return response

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model,
            "output": self._items,
            "service_tier": "default",
            **dict.fromkeys(_UNSET),
            **{name: self._body.get(name, default) for name, default in _ECHOED.items()},
            "usage": None,
        }

    def _add(self, prefix: str, **fields: Any) -> None:
        index = len(self._items)
        self._items.append(
            {"id": f"{prefix}_{self._id}_{index}", "status": "in_progress", **fields}
        )
        self._event("output_item.added", output_index=index, item=self._items[-1])

    def _finish(self, status: str, **fields: Any) -> None:
        self._items[-1].update(fields, status=status)
        self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _in_text(self, kind: Kind, step: str, scores: list[Json], **fields: Any) -> None:
        more: Json = {"logprobs": scores} if kind == "text" else {}
        self._in_item(f"{_PARTS[kind]}.{step}", content_index=0, **fields, **more)

    def _in_item(self, kind: str, **fields: Any) -> None:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> None:
        name = f"response.{kind}"
        self._emit({"type": name, **fields, "sequence_number": self._events}, name)
        self._events += 1
