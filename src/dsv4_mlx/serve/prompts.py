"""Turns a validated request into a `Work` item: its prompt, length limit and sampling options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .refusal import Refusal
from .settings import Settings
from .worker import Budget, Chat, Work

_SAMPLING = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_BLOCK, _SLACK = 1 << 16, 32


def encode_raw(tokenizer: Any, text: str) -> list[int]:
    """Unlike `encode`, the batch form releases the GIL, so the model's thread keeps running."""
    return tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def require_fit(tokenizer: Any, prompt: list[str], context: int) -> None:
    """Refuse text that is far too long before all of it is tokenized, which takes gigabytes."""
    text, count = "".join(prompt), 0
    if len(text) <= 2 * context:
        return
    for start in range(0, len(text), _BLOCK):
        # Each cut may split a token or two. The exact count is checked later.
        count += len(encode_raw(tokenizer, text[start : start + _BLOCK])) - _SLACK
        if count > context:
            raise _too_long(count, context)


def work_for(
    prompt: list[int] | Chat,
    size: int,
    body: Mapping[str, Any],
    settings: Settings,
    budget: Budget | None = None,
    **options: Any,
) -> Work:
    if size >= settings.context:
        raise _too_long(size, settings.context)
    asked = next((body[name] for name in _LENGTHS if name in body), settings.max_tokens)
    options = settings.sampling | options
    options |= {ours: body[name] for name, ours in _SAMPLING.items() if name in body}
    if "seed" in body:
        options["seed"] = body["seed"]
    if options.get("top_k") == -1:
        options["top_k"] = 0
    # In these APIs a top_p of 0 means greedy. To mlx-lm's samplers it would mean no limit.
    if body.get("top_p") == 0:
        options |= {"temp": 0.0, "top_p": 1.0}
    return Work(prompt, size, min(asked, settings.context - size), options, budget)


def stops_of(body: Mapping[str, Any]) -> list[str]:
    stops = body.get("stop") or body.get("stop_sequences") or []
    return [stops] if isinstance(stops, str) else stops


def _too_long(tokens: int, context: int) -> Refusal:
    # Agents shorten their history on seeing Anthropic's wording or OpenAI's code.
    return Refusal(
        f"prompt is too long: {tokens} tokens > {context - 1} maximum. Shorten the conversation.",
        code="context_length_exceeded",
    )
