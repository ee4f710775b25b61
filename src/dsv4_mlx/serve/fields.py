"""Which fields each API may carry. One that is not listed here is refused, never ignored.

Messages and tools are checked as they are read, in `readers/`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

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


def _objects(value: Any, where: str) -> Iterator[tuple[Mapping[str, Any], str]]:
    """The objects in a list. Anything else is skipped, and refused when it is read."""
    for n, member in enumerate(value if isinstance(value, list) else ()):
        if isinstance(member, dict):
            yield member, f"{where}[{n}]"


def _tools(value: Any, where: str) -> None:
    for tool, place in _objects(value, where):
        function = tool.get("function")
        strict = (function if isinstance(function, dict) else tool).get("strict")
        only(None, False, why=_UNCONSTRAINED)(strict, f"{place}.strict")
        _tools(tool.get("tools"), f"{place}.tools")


def _stop(value: Any, where: str) -> None:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or len(stops) > 16:
        raise Refusal(f"{where} must be a string, or a list of at most 16.")
    if not all(isinstance(stop, str) and 0 < len(stop) <= 1000 for stop in stops):
        raise Refusal(f"Each string of {where} must have 1 to 1000 characters.")


_UNCONSTRAINED = "output is not constrained to a format"
_STATELESS = "replies are not stored, so send the whole conversation each time"
_FLAG = typed(bool, "true or false")
_LENGTH = number(1, 2**31 - 1, whole=True)
_PLAIN = only({"type": "text"}, why=_UNCONSTRAINED)
_NO_LOGPROBS = only(0, why="log probabilities are not reported")
_THINKING = record(
    type=only("enabled", "adaptive", "disabled", why="it is not a kind of thinking"),
    budget_tokens=_LENGTH,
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
    "top_logprobs": _NO_LOGPROBS,
    "frequency_penalty": only(0, why="there are no penalties"),
    "presence_penalty": only(0, why="there are no penalties"),
    "repetition_penalty": only(1, why="there are no penalties"),
}
_CHOICES = _OPENAI | {
    "max_tokens": _LENGTH,
    "stop": _stop,
    "n": only(1, why="a request gets one reply"),
    "logprobs": _NO_LOGPROBS,
    "logit_bias": only({}, why="logits cannot be biased"),
}

COMPLETIONS = record(
    **_CHOICES,
    prompt=anything,
    best_of=only(1, why="a request gets one reply"),
    echo=only(False, why="the prompt is not sent back"),
    suffix=only("", why="text is only continued"),
)
CHAT = record(
    **_CHOICES,
    messages=anything,
    max_completion_tokens=_LENGTH,
    tools=_tools,
    tool_choice=anything,
    parallel_tool_calls=_FLAG,
    reasoning_effort=anything,
    thinking=_THINKING,
    chat_template_kwargs=record(enable_thinking=_FLAG, thinking=_FLAG, reasoning_effort=anything),
    response_format=_PLAIN,
    modalities=only(["text"], why="the model writes only text"),
    verbosity=only("medium", why="the model has no such setting"),
)
RESPONSES = record(
    **_OPENAI,
    input=anything,
    instructions=anything,
    max_output_tokens=_LENGTH,
    tools=_tools,
    tool_choice=anything,
    parallel_tool_calls=_FLAG,
    reasoning=record(effort=anything, summary=anything),
    text=record(format=_PLAIN, verbosity=only("medium", why="the model has no such setting")),
    # Clients ask for this so as to send reasoning back later. Ours can be, as plain text.
    include=each(only("reasoning.encrypted_content", why="there is no such output")),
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
    tools=_tools,
    tool_choice=record(type=anything, name=anything, disable_parallel_tool_use=_FLAG),
    thinking=_THINKING,
    output_config=record(effort=anything, format=only(why=_UNCONSTRAINED)),
    cache_control=anything,
    context_management=record(
        edits=each(
            only({"type": "clear_thinking_20251015", "keep": "all"}, why="context is never edited")
        )
    ),
)
