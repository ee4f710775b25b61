"""Turns generated tokens into a Chat Completions, Responses or Messages reply, streamed or not."""

from __future__ import annotations

import json
import time
import uuid
from typing import Any

from deepseek_recipe import InferenceChunk, InferenceFinishReason, PromptUsage, StreamProcessor

from ..text.decoding import Decoder
from .calls import ToolCallFilter, respell
from .conversations import MESSAGES, RESPONSES, Api, prepare
from .exchange import Exchange, event
from .refusal import Refusal
from .settings import Settings
from .worker import Output


class Answer(Exchange):
    def __init__(self, api: Api, body: dict[str, Any], tokenizer: Any, settings: Settings) -> None:
        self._id = api.id_prefix + uuid.uuid4().hex
        self._api, self._name = api, settings.name
        self._prepared = prepare(api, body, self._id, tokenizer, settings)
        super().__init__(self._prepared.work, body.get("stream", False))
        self._decoder = Decoder(tokenizer)
        self._calls = ToolCallFilter(
            self._prepared.parsing.parse_tool_calls, self._prepared.single_call
        )
        self._processor: StreamProcessor | None = None
        self._whole: Any = None
        self._sent = 0

    def push(self, output: Output) -> str:
        chunks: list[InferenceChunk] = []
        calls = self._calls
        if self._processor is None:
            # The first event carries the count of cached prompt tokens, which is known only now.
            self._processor, chunks = self._start(output.prompt_tokens, output.cached_tokens)
        # Token by token, so that usage ends at a stop string even with speculative decoding.
        for token in output.tokens:
            if not calls.done:
                chunks.append(InferenceChunk.text(calls.feed(self._decoder.decode([token])), 1))
        if output.finish_reason or calls.done:
            chunks.append(InferenceChunk.text(calls.feed([self._decoder.flush()], last=True)))
            # Report a truncated call as "length". Given "tool_calls", a client would run it.
            cut = output.finish_reason == "length" or calls.cut_short
            reason = InferenceFinishReason.Length if cut and not calls.done else None
            chunks.append(InferenceChunk.finish(reason or InferenceFinishReason.Stop))
        events = []
        for chunk in chunks:
            if not self._processor.finished:
                events += self._processor.push(chunk)
        self.finished = self._processor.finished
        return respell(self._streamed(events) if self.stream else self._gathered(events))

    def ping(self) -> str:
        return event('{"type":"ping"}', "ping") if self._api is MESSAGES else super().ping()

    def failure(self, refusal: Refusal) -> str:
        body = refusal.body()
        if self._api is RESPONSES:
            error = {"code": "server_error", "message": str(refusal)}
            response = {"id": self._id, "object": "response", "status": "failed", "error": error}
            body = {"type": "response.failed", "sequence_number": self._sent, "response": response}
        named = self._api in (MESSAGES, RESPONSES)
        return event(json.dumps(body), body["type"] if named else None)

    def _start(self, size: int, cached: int) -> tuple[StreamProcessor, list[InferenceChunk]]:
        prepared = self._prepared
        self._whole = self._api.response(self._id, self._name, int(time.time()), size, cached)
        usage = PromptUsage(prompt_tokens=size, prompt_cache_hit_tokens=cached)
        opened = InferenceChunk.text(self._calls.feed(prepared.opened))
        processor = StreamProcessor(prepared.generator, prepared.parsing)
        return processor, [InferenceChunk.ready(prompt_usage=usage), opened]

    def _streamed(self, events: list[Any]) -> str:
        response = self._api.response
        self._sent += len(events)
        text = "".join(event(one.to_json(), response.sse_event_name(one)) for one in events)
        done = response.sse_done_data()
        return text + event(done) if self.finished and done else text

    def _gathered(self, events: list[Any]) -> str:
        for one in events:
            self._whole.accumulate(one)
        return self._whole.to_json() if self.finished else ""
