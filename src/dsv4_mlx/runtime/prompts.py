"""The forms in which a prompt can be given, as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ..config import Config
from ..errors import Error
from ..text.chat import encode_chat

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | np.ndarray | mx.array


def encode(prompt: Prompt, tokenizer: Any, config: Config, chat: Mapping[str, Any]) -> np.ndarray:
    messages = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
    if chat and not messages:
        raise Error(
            f"{min(chat)} is not an option of generation. Check its spelling; options of the chat "
            "format need a list of messages as the prompt."
        )
    if tokenizer is None and (messages or isinstance(prompt, str)):
        raise Error("This Session has no tokenizer. Give it one, or pass token ids.")
    if messages:
        prompt = encode_chat(tokenizer, cast(Any, prompt), **chat)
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
    if len(tokens) >= config.max_position_embeddings:
        raise Error(
            f"The prompt has {len(tokens):,} tokens, which leaves no room for a reply in the "
            f"model's context of {config.max_position_embeddings:,}. Shorten it."
        )
    return tokens.astype(np.int32)


def _encode_text(text: str, tokenizer: Any) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"The prompt is not valid Unicode ({error}). Pass UTF-8 text.") from None
    tokens, start = tokenizer.encode(text, add_special_tokens=False), tokenizer.bos_token_id
    return tokens if start is None or tokens[:1] == [start] else [start, *tokens]
