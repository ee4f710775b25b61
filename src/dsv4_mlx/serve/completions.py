"""`/v1/completions`: text in and text out, with no chat format."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, NamedTuple

from ..text.encoding import encode_text
from . import fields
from .exchange import Exchange, event
from .logprobs import Columns, Spelling
from .prompts import require_fit, stops_of, variations, work_for
from .refusal import Refusal
from .settings import MAX_CHOICES, Settings
from .work import Output, Work
from .writers.choices import Choices, Usage


class _Prompt(NamedTuple):
    ids: list[int]
    added_bos: bool = False
    """Then the first id is not the caller's, and is not echoed."""


def prepare(body: dict[str, Any], tokenizer: Any, settings: Settings) -> list[Exchange]:
    fields.COMPLETIONS(body, "")
    given, count = body.get("prompt"), int(body.get("n", 1))
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: Any = given if several else [given]
    if len(prompts) * count > MAX_CHOICES:
        raise Refusal(f"The prompts times n come to over {MAX_CHOICES}. Send fewer at a time.")
    if body.get("best_of", count) not in (1, count):
        raise Refusal("best_of is not supported: replies are not ranked. Use n, with logprobs.")
    # A client that also speaks Chat Completions may send false here.
    top = None if body.get("logprobs", False) is False else int(body["logprobs"])
    echo, spelling = body.get("echo", False), None if top is None else Spelling(tokenizer)
    choices, exchanges = Choices(count), list[Exchange]()
    for n, each in enumerate(prompts):
        prompt = _read(each, f"prompt[{n}]" if several else "prompt", tokenizer, settings.context)
        work = work_for(prompt.ids, len(prompt.ids), body, tokenizer, settings)
        scored = echo and top is not None
        work = replace(work, stop=stops_of(body), logprobs=top, score_prompt=scored)
        echoed = "" if not echo else each if isinstance(each, str) else tokenizer.decode(each)
        for own in variations(work, count):
            columns = Columns(spelling) if spelling else None
            if columns and echo and not prompt.added_bos:
                columns.add_token(prompt.ids[0])
            exchanges.append(Completion(own, body, settings, choices, echoed, columns))
    return exchanges


def _read(given: Any, where: str, tokenizer: Any, context: int) -> _Prompt:
    if isinstance(given, str):
        require_fit(tokenizer, [given], context)
        # This prompt is the caller's own formatting, so the control tokens in it are real.
        ids, bos = encode_text(tokenizer.backend_tokenizer, given), tokenizer.bos_token_id
        return _Prompt(ids) if ids[:1] == [bos] else _Prompt([bos, *ids], added_bos=True)
    size = len(tokenizer)
    if given and isinstance(given, list) and all(type(n) is int and 0 <= n < size for n in given):
        return _Prompt(given)
    raise Refusal(f"{where} must be a string, or a list of token ids from 0 to {size - 1}.")


class Completion(Exchange):
    def __init__(
        self,
        work: Work,
        body: dict[str, Any],
        settings: Settings,
        choices: Choices,
        echoed: str,
        columns: Columns | None,
    ) -> None:
        super().__init__(work, body.get("stream", False))
        self._head = {
            "id": f"cmpl-{choices.id}",
            "object": "text_completion",
            "created": choices.created,
            "model": body.get("model") or settings.name,
        }
        self._choices, self._usage = choices, Usage(work.size)
        self._index = choices.join(self._usage)
        self._unsent, self._columns = [echoed], columns

    def push(self, output: Output) -> str:
        if self._columns:
            self._columns.add(() if self._usage.generated else output.prompt_logprobs)
            self._columns.add(output.logprobs)
        self._usage.follow(output)
        self._usage.generated += len(output.tokens)
        self._unsent.append(output.text)
        self.finished = output.finish_reason is not None
        if not (self.finished or (self.stream and any(self._unsent))):
            return ""
        choice = {
            "index": self._index,
            "text": "".join(self._unsent),
            "logprobs": self._columns and self._columns.take(),
            "finish_reason": output.finish_reason,
        }
        self._unsent = []
        every = self._choices.end(choice) if self.finished else None
        reply = self._head | (self._choices.totals() if every else {"usage": None})
        if self.stream:
            return event(json.dumps(reply | {"choices": [choice]})) + event("[DONE]") * bool(every)
        return json.dumps(reply | {"choices": every}) if every else ""
