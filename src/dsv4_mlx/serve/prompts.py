"""Turns a validated request into a `Work` item: its prompt, length limit and sampling options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..text.encoding import encode_blocks
from .refusal import Refusal
from .settings import Settings
from .work import Chat, Work

_SAMPLING = {"temperature": "temp", **{name: name for name in ("top_p", "top_k", "min_p", "seed")}}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def require_fit(tokenizer: Any, prompt: list[str], context: int) -> None:
    """Refuse text that is far too long before all of it is tokenized."""
    text, count = "".join(prompt), 0
    # No token is shorter than a byte.
    if len(text.encode(errors="replace")) <= 2 * context:
        return
    for ids in encode_blocks(tokenizer.backend_tokenizer, text):
        if (count := count + len(ids)) > context:
            raise _too_long(count, context)


def work_for(
    prompt: list[int] | Chat, size: int, body: Mapping[str, Any], tokenizer: Any, settings: Settings
) -> Work:
    if size >= settings.context:
        raise _too_long(size, settings.context)
    asked = next((body[name] for name in _LENGTHS if name in body), settings.max_tokens)
    sampling = settings.sampling | {v: body[name] for name, v in _SAMPLING.items() if name in body}
    if sampling.get("top_k") == -1:
        sampling["top_k"] = 0
    # In these APIs a top_p of 0 means greedy. To mlx-lm's samplers it would mean no limit.
    if body.get("top_p") == 0:
        sampling |= {"temp": 0.0, "top_p": 1.0}
    penalties = {name: body[name] for name in _PENALTIES if name in body}
    if biases := body.get("logit_bias"):
        penalties["logit_bias"] = _by_token(biases, len(tokenizer))
    return Work(prompt, size, min(asked, settings.context - size), sampling, penalties)


def variations(work: Work, count: int) -> list[Work]:
    """The `n` choices for one prompt. With a seed, choice i is what `seed + i` gives alone."""
    if (seed := work.sampling.get("seed")) is None:
        return [work] * count
    return [replace(work, sampling=work.sampling | {"seed": seed + n}) for n in range(count)]


def stops_of(body: Mapping[str, Any]) -> list[str]:
    stops = body.get("stop") or body.get("stop_sequences") or []
    return [stops] if isinstance(stops, str) else stops


def _by_token(biases: Mapping[str, float], size: int) -> dict[int, float]:
    for key in biases:
        if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < size):
            raise Refusal(f"logit_bias has the key {key!r:.40}. Use token ids, 0 to {size - 1}.")
    return {int(key): bias for key, bias in biases.items()}


def _too_long(tokens: int, context: int) -> Refusal:
    # Agents shorten their history on seeing Anthropic's wording or OpenAI's code.
    return Refusal(
        f"prompt is too long: {tokens} tokens > {context - 1} maximum. Shorten the conversation.",
        code="context_length_exceeded",
    )
