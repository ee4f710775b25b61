"""`/v1/completions`: text in and text out, with no chat format."""

from __future__ import annotations

import json
import time
import uuid
from typing import Any

from . import fields
from .exchange import Exchange, event
from .prompts import encode_raw, require_fit, stops_of, work_for
from .refusal import Refusal
from .settings import Settings
from .worker import Output, Work


def prepare(body: dict[str, Any], tokenizer: Any, settings: Settings) -> Exchange:
    fields.COMPLETIONS(body, "")
    prompt = _prompt(body.get("prompt"), tokenizer, settings.context)
    work = work_for(prompt, len(prompt), body, settings, stop=stops_of(body))
    return Completion(work, body, body.get("model") or settings.name)


def _prompt(given: Any, tokenizer: Any, context: int) -> list[int]:
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str | list):
        (given,) = given
    if isinstance(given, str):
        require_fit(tokenizer, [given], context)
        # This prompt is the caller's own formatting, so the control tokens in it are real.
        ids = encode_raw(tokenizer, given)
        bos = tokenizer.bos_token_id
        return ids if ids[:1] == [bos] else [bos, *ids]
    size = len(tokenizer)
    if given and isinstance(given, list) and all(type(n) is int and 0 <= n < size for n in given):
        return given
    raise Refusal(f"prompt must be one string, or one list of token ids from 0 to {size - 1}.")


class Completion(Exchange):
    def __init__(self, work: Work, body: dict[str, Any], name: str) -> None:
        super().__init__(work, body.get("stream", False))
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._texts: list[str] = []
        self._count = 0

    def push(self, output: Output) -> str:
        self._count += len(output.tokens)
        self._texts.append(output.text)
        self.finished = output.finish_reason is not None
        if self.stream:
            sent = event(self._json(output.text, output)) if output.text or self.finished else ""
            return sent + event("[DONE]") * self.finished
        return self._json("".join(self._texts), output) if self.finished else ""

    def _json(self, text: str, output: Output) -> str:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": output.finish_reason}
        usage = {
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": self._count,
            "total_tokens": output.prompt_tokens + self._count,
            "prompt_tokens_details": {"cached_tokens": output.cached_tokens},
        }
        return json.dumps(
            self._head | {"choices": [choice], "usage": usage if self.finished else None}
        )
