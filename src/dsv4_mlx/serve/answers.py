"""Turns generated tokens into a Chat Completions, Responses or Messages reply, streamed or not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..engine.logprobs import Logprob
from ..text import chat
from ..text.arguments import Schema
from ..text.decoding import Decoder
from ..text.releases import END_THINK
from ..text.replies import Part, Reasoning, ReplyParser, ToolCall
from ..text.stops import StopStrings
from .conversations import Api, Prepared, prepare
from .exchange import Exchange
from .logprobs import Spelling
from .own_replies import OwnReplies, call_id
from .prompts import stops_of, variations
from .readers.tools import Tool
from .refusal import Refusal
from .settings import Settings
from .work import Output
from .writers.base import Call, Ending, Kind
from .writers.choices import Choices, Usage


def answers(
    api: Api, own_replies: OwnReplies, body: dict[str, Any], tokenizer: Any, settings: Settings
) -> list[Exchange]:
    """One for each choice that the request asks for."""
    prepared = prepare(api, body, tokenizer, settings, own_replies)
    choices = Choices(count := int(body.get("n", 1)))
    spelling = None if prepared.work.logprobs is None else Spelling(tokenizer)
    return [
        Answer(replace(prepared, work=work), tokenizer, settings, own_replies, choices, spelling)
        for work in variations(prepared.work, count)
    ]


class Answer(Exchange):
    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Any,
        settings: Settings,
        own_replies: OwnReplies,
        choices: Choices,
        spelling: Spelling | None,
    ) -> None:
        body = prepared.body
        super().__init__(prepared.work, body.get("stream", False))
        self._prepared, self._tokenizer, self._settings = prepared, tokenizer, settings
        self._own_replies, self._spelling = own_replies, spelling
        self._usage = Usage(self.work.size)
        # Claude Code drops the reasoning of replies that name another model than it asked for.
        model = body.get("model") or settings.name
        self._writer = prepared.api.writer(body, model, prepared.thinking, self._usage, choices)
        self._decoder, self._stops = Decoder(tokenizer), StopStrings(stops_of(body))
        self._parser = ReplyParser(
            [tool.schema for tool in prepared.tools.offered],
            thinking=self.work.in_reasoning,
            single=prepared.single_call,
        )
        self._parser.feed(prepared.opened)
        self._tokens: list[int] = []
        self._texts: dict[Kind, list[str]] = {"reasoning": [], "text": []}
        self._calls: list[Call] = []
        self._fault: ToolCall | None = None
        """The first call that must not be run. None after it is offered."""

    def push(self, output: Output) -> str:
        usage, parser = self._usage, self._parser
        usage.follow(output)
        self._writer.start()
        # Token by token, so that usage ends at a stop string even with speculative decoding.
        for token, score in zip_longest(output.tokens, output.logprobs):
            if not (parser.done or self._stops.found):
                self._tokens.append(token)
                usage.generated += 1
                usage.reasoning += parser.in_reasoning
                if score:
                    self._score(score)
                self._write(parser.feed(self._decoder.decode([token])))
        if output.finish_reason or parser.done or self._stops.found:
            self._finish(output.finish_reason == "length" and not parser.done)
        return self._writer.take()

    def ping(self) -> str:
        self._writer.keep_alive()
        return self._writer.take()

    def failure(self, refusal: Refusal) -> str:
        self._writer.fail(refusal)
        return self._writer.take()

    def _score(self, score: Logprob) -> None:
        """The tokens that end the reasoning and the reply have no text, and so no entry."""
        assert self._spelling is not None
        ends = self._tokenizer.backend_tokenizer.token_to_id(END_THINK)
        if score.token != ends and score.token not in self._tokenizer.eos_token_ids:
            kind: Kind = "reasoning" if self._parser.in_reasoning else "text"
            self._writer.score(kind, self._spelling.entry(score))

    def _write(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if self._stops.found or self._fault:
                return
            if isinstance(part, ToolCall):
                self._release_text()
                self._call(part)
                continue
            kind: Kind = "reasoning" if isinstance(part, Reasoning) else "text"
            started = self._texts[kind] or self._prepared.continued
            if text := part.text if started else part.text.lstrip("\n"):
                self._texts[kind].append(text)
                self._writer.write(kind, self._stops.feed(text) if kind == "text" else text)

    def _release_text(self) -> None:
        self._writer.write("text", self._stops.feed("", last=True))

    def _call(self, call: ToolCall) -> None:
        tools = self._prepared.tools
        # A name that is no tool's goes to the client, whose error lets the model try again.
        tool = tools.declared.get(call.name) or Tool(call.name, call.name)
        if call.name in tools.declared and not tools.allows(call.name):
            error = f"The call of {call.name} was not run: tool_choice does not allow it."
            call = ToolCall(call.name, error=error)
        if call.error:
            self._fault = call
        if call.error and not call.cut_short:
            self._writer.write("text", "\n\n" * bool(self._texts["text"]) + f"[{call.error}]")
        elif call.name:
            made = call_id(call.arguments, Schema(tool.parameters))
            self._calls.append(Call(made, tool, None if call.error else call.arguments))
            self._writer.call(self._calls[-1])

    def _finish(self, interrupted: bool) -> None:
        parser, usage = self._parser, self._usage
        self._write(parser.feed([self._decoder.flush()]) + parser.finish(interrupted))
        self._release_text()
        ending: Ending = "calls" if self._calls else "stop"
        if interrupted and not self._stops.found:
            full = usage.prompt + usage.generated >= self._settings.context
            ending = "context" if full else "length"
        elif self._fault and self._fault.cut_short:
            # Given "tool_calls", a client would run it.
            ending = "length"
        elif self._stops.found and not self._calls:
            ending = "stop_string"
        self._writer.end(ending, self._stops.found if ending == "stop_string" else None)
        if ending == "calls" and not (self._fault or self._stops.found or self._prepared.continued):
            self._remember()
        self.finished = True

    def _remember(self) -> None:
        prepared, tokenizer = self._prepared, self._tokenizer
        tokens = chat.encode_pieces(tokenizer, prepared.opened) + self._tokens
        if tokens[-1] in tokenizer.eos_token_ids:
            tokens.pop()
        elif self._parser.done:
            closer = chat.markup(f"\n</{self._settings.release.calls}>")
            # The token that ended the call may hold the new line too.
            if tokenizer.decode(tokens[-1:]).endswith("\n"):
                closer[0] = closer[0].lstrip()
            tokens += chat.encode_pieces(tokenizer, closer)
        reasoning, text = ("".join(texts) for texts in self._texts.values())
        self._own_replies.remember(tokens, prepared.thinking, reasoning, text, self._calls)
