"""Which fields each API may carry. One that is not listed here is refused, never ignored.

Messages, tools and formats are checked as they are read, in `readers/` and `formats.py`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from ..engine.logprobs import MAX_TOP
from .readers.content import log_once
from .refusal import Refusal

Rule = Callable[[Any, str], None]
"""Raises unless the value, found at that place in the request, can be honoured."""


def anything(value: Any, where: str) -> None:
    """For a field that is checked where it is used, or that cannot change the reply."""


def only(*allowed: Any, why: str) -> Rule:
    def check(value: Any, where: str) -> None:
        if value not in allowed:
            raise Refusal(f"{where} = {json.dumps(value):.60} is not supported: {why}. Remove it.")

    return check


def number(least: float, most: float, whole: bool = False) -> Rule:
    def check(value: Any, where: str) -> None:
        if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
            raise Refusal(f"{where} must be a {'whole ' * whole}number from {least} to {most}.")

    return check


def typed(kind: type, noun: str) -> Rule:
    def check(value: Any, where: str) -> None:
        if not isinstance(value, kind):
            raise Refusal(f"{where} must be {noun}.")

    return check


def besides(*allowed: Any, rule: Rule) -> Rule:
    """Clients spell a setting that is off in several ways, such as 0, 0.0 and false."""

    def check(value: Any, where: str) -> None:
        if value not in allowed:
            rule(value, where)

    return check


def record(**rules: Rule) -> Rule:
    def check(value: Any, where: str) -> None:
        typed(dict, "an object")(value, where)
        for name, member in value.items():
            place = f"{where}.{name:.60}".lstrip(".")
            if member is None:
                continue
            if name not in rules:
                raise Refusal(f"{place} is not supported by this server. Remove it.")
            rules[name](member, place)

    return check


def each(rule: Rule) -> Rule:
    def check(value: Any, where: str) -> None:
        typed(list, "a list")(value, where)
        for n, member in enumerate(value):
            rule(member, f"{where}[{n}]")

    return check


def _biases(value: Any, where: str) -> None:
    typed(dict, "an object")(value, where)
    for token, bias in value.items():
        number(-100, 100)(bias, f"{where}.{token:.20}")


def _verbosity(value: Any, where: str) -> None:
    """OpenAI's Agents SDK sends one by default, so it cannot be refused."""
    only("low", "medium", "high", why="it is not a verbosity")(value, where)
    if value != "medium":
        log_once("verbosity is passed over: the model has no such setting.")


def _stop(value: Any, where: str) -> None:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or len(stops) > 16:
        raise Refusal(f"{where} must be a string, or a list of at most 16.")
    if not all(isinstance(stop, str) and 0 < len(stop) <= 1000 for stop in stops):
        raise Refusal(f"Each string of {where} must have 1 to 1000 characters.")


LOGPROBS_INCLUDED = "message.output_text.logprobs"
_STATELESS = "replies are not stored, so send the whole conversation each time"
_FLAG = typed(bool, "true or false")
_LENGTH = number(0, 2**31 - 1, whole=True)
_TOP = besides(0, 1, rule=number(0, MAX_TOP, whole=True))
_PENALTY = besides(0, rule=number(-2, 2))
_THINKING = record(
    type=only("enabled", "adaptive", "disabled", why="it is not a kind of thinking"),
    budget_tokens=number(1, 2**31 - 1, whole=True),
    display=anything,
)
_COMMON = {
    "model": typed(str, "a string"),
    "stream": _FLAG,
    "temperature": number(0, 2),
    "top_p": number(0, 1),
    "top_k": number(-1, 2**31 - 1, whole=True),
    "min_p": number(0, 1),
    "seed": number(0, 2**63 - 1, whole=True),
    "metadata": anything,
    "service_tier": anything,
}
_OPENAI = _COMMON | {
    "user": anything,
    "safety_identifier": anything,
    "prompt_cache_key": anything,
    "prompt_cache_retention": anything,
    "stream_options": record(include_usage=_FLAG, include_obfuscation=_FLAG),
    "store": only(False, why=_STATELESS),
    "frequency_penalty": _PENALTY,
    "presence_penalty": _PENALTY,
    "repetition_penalty": besides(1, rule=number(0.01, 10)),
}
_CHOICES = _OPENAI | {
    "max_tokens": _LENGTH,
    "stop": _stop,
    "n": besides(1, rule=number(1, 128, whole=True)),
    "logit_bias": _biases,
}

COMPLETIONS = record(
    **_CHOICES,
    prompt=anything,
    best_of=anything,
    echo=besides(0, rule=_FLAG),
    logprobs=_TOP,
    top_logprobs=only(0, why="on this route, logprobs gives the number of alternatives"),
    suffix=only("", why="text is only continued"),
)
CHAT = record(
    **_CHOICES,
    messages=anything,
    max_completion_tokens=_LENGTH,
    tools=anything,
    tool_choice=anything,
    parallel_tool_calls=_FLAG,
    reasoning_effort=anything,
    thinking=_THINKING,
    chat_template_kwargs=record(enable_thinking=_FLAG, thinking=_FLAG, reasoning_effort=anything),
    response_format=anything,
    logprobs=only(True, False, why="it is true or false here, and top_logprobs is the number"),
    top_logprobs=_TOP,
    modalities=only(["text"], why="the model writes only text"),
    verbosity=_verbosity,
)
RESPONSES = record(
    **_OPENAI,
    input=anything,
    instructions=anything,
    max_output_tokens=_LENGTH,
    tools=anything,
    tool_choice=anything,
    parallel_tool_calls=_FLAG,
    reasoning=record(effort=anything, summary=anything),
    text=record(format=anything, verbosity=_verbosity),
    # Clients ask for this so as to send reasoning back later. Ours can be, as plain text.
    include=each(
        only("reasoning.encrypted_content", LOGPROBS_INCLUDED, why="there is no such output")
    ),
    top_logprobs=_TOP,
    truncation=only("disabled", why="a prompt is never shortened"),
    background=only(False, why=_STATELESS),
    previous_response_id=only(why=_STATELESS),
    conversation=only(why=_STATELESS),
    client_metadata=anything,
)
MESSAGES = record(
    **_COMMON,
    messages=anything,
    system=anything,
    max_tokens=_LENGTH,
    stop_sequences=_stop,
    tools=anything,
    tool_choice=record(type=anything, name=anything, disable_parallel_tool_use=_FLAG),
    thinking=_THINKING,
    output_config=record(effort=anything, format=anything),
    output_format=anything,
    cache_control=anything,
    context_management=record(
        edits=each(
            only({"type": "clear_thinking_20251015", "keep": "all"}, why="context is never edited")
        )
    ),
)
