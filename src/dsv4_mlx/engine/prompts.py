"""The forms in which a prompt can be given, as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from ..cache import Image
from ..config import Config
from ..config.v41 import VisionConfig
from ..errors import Error
from ..text.chat import encode_chat
from ..text.images import read_image
from ..text.releases import END_THINK, THINK

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | np.ndarray | mx.array


class Encoded(NamedTuple):
    tokens: np.ndarray
    images: Sequence[Image] = ()


def encode(
    prompt: Prompt,
    tokenizer: Any,
    config: Config,
    chat: Mapping[str, Any],
    images: Sequence[Any] = (),
) -> Encoded:
    if not isinstance(images, list | tuple):
        raise Error(f"images is {images!r:.60}. Pass a list of paths, bytes or PIL images.")
    messages = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
    if chat and not messages:
        raise Error(
            f"{min(chat)} is not an option of generation. Check its spelling; options of the chat "
            "format need a list of messages as the prompt."
        )
    if tokenizer is None and (messages or isinstance(prompt, str)):
        raise Error("This Session has no tokenizer. Give it one, or pass token ids.")
    if messages:
        if images:
            _vision_of(config)
            prompt = _with_images(cast(Any, prompt), images)
        prompt = encode_chat(tokenizer, cast(Any, prompt), **chat)
        images = prompt.images
    elif isinstance(prompt, str):
        prompt = _encode_text(prompt, tokenizer)
    try:
        tokens = np.array(prompt)
    except (TypeError, ValueError, RuntimeError):
        tokens = np.array(None)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise Error(
            f"The prompt is {prompt!r:.80}. Pass a string, or a flat list of at least one token id "
            "or message."
        )
    if len(unknown := tokens[(tokens < 0) | (tokens >= config.vocab_size)]):
        raise Error(
            f"The prompt has token id {unknown[0]}, but the model's ids run from 0 to "
            f"{config.vocab_size - 1}. Use the tokenizer that came with the model."
        )
    tokens, spans = _expanded(tokens, images, config) if images else (tokens, [])
    if len(tokens) >= config.max_position_embeddings:
        raise Error(
            f"The prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
            f"model's context of {config.max_position_embeddings:,}. Shorten it."
        )
    return Encoded(tokens.astype(np.int32), spans)


def require_open_turn(prompt: Prompt, chat: Mapping[str, Any]) -> None:
    """After a turn that has ended, the model would write whatever follows an end-of-sentence."""
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else None
    is_reply = isinstance(last, Mapping) and last.get("role") == "assistant"
    if is_reply and not (chat.get("continue_final_message") or cast(Any, last).get("task")):
        raise Error(
            "The last message is the assistant's, so there is nothing to answer. Add a user's "
            "message or the results of its calls, or pass continue_final_message=True."
        )


def ends_in_reasoning(tokens: np.ndarray, tokenizer: Any) -> bool:
    """Whether a reply to this prompt starts inside a `<think>` that is still open."""
    marks = [tokenizer.backend_tokenizer.token_to_id(mark) for mark in (THINK, END_THINK)]
    found = tokens[np.isin(tokens, [mark for mark in marks if mark is not None])]
    return bool(len(found) and found[-1] == marks[0])


def _vision_of(config: Config) -> tuple[VisionConfig, int]:
    vision, placeholder = getattr(config, "vision", None), getattr(config, "image_token_id", None)
    if vision is None or placeholder is None:
        raise Error(
            "This model has no vision tower, so it cannot read images. "
            "Use a V4.1 checkpoint that has one."
        )
    return vision, placeholder


def _with_images(messages: Sequence[Any], images: Sequence[Any]) -> list[Any]:
    """The images go at the start of the last message."""
    *earlier, last = messages
    if not isinstance(last, Mapping):
        return list(messages)  # The chat format names the fault.
    content = last.get("content") or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    shown = [{"type": "image", "image": image} for image in images]
    return [*earlier, {**last, "content": shown + parts}]


def _expanded(
    tokens: np.ndarray, sources: Sequence[Any], config: Config
) -> tuple[np.ndarray, list[Image]]:
    """Each placeholder becomes its image's span. Without any, they follow the first token."""
    vision, placeholder = _vision_of(config)
    if placeholder not in tokens:
        tokens = np.insert(tokens, 1, [placeholder] * len(sources))
    places = np.flatnonzero(tokens == placeholder)
    if len(places) != len(sources):
        raise Error(
            f"The prompt has {len(places)} image tokens (id {placeholder}) for {len(sources)} "
            "images. Give it one for each, or none."
        )
    repeats, images, added = np.ones(len(tokens), int), [], 0
    for number, (place, source) in enumerate(zip(places.tolist(), sources, strict=True), 1):
        pixels, span = read_image(source, vision, f"Image {number}")
        images.append(Image(place + added, span, pixels))
        repeats[place], added = span, added + span - 1
        if len(tokens) + added >= config.max_position_embeddings:
            break  # The caller refuses it, so the others need not be decoded.
    return tokens.repeat(repeats), images


def _encode_text(text: str, tokenizer: Any) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"The prompt is not valid Unicode ({error}). Pass UTF-8 text.") from None
    tokens, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.bos_token_id
    return tokens if start is None or tokens[:1] == [start] else [start, *tokens]
