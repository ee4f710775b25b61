"""The forms in which experiments take their prompts."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from ..engine.prompts import Prompt, encode
from ..errors import Error
from ..models import Model
from ..runner.token_ids import as_token_ids

TokenIds: TypeAlias = mx.array | np.ndarray | Sequence[int]
Prompts: TypeAlias = Sequence[Prompt]


def as_batch(tokens: Any) -> mx.array:
    """`[batch, tokens]`, from that or from a flat list of ids."""
    tokens = tokens.tolist() if isinstance(tokens, mx.array | np.ndarray) else tokens
    flat = isinstance(tokens, Sequence) and all(isinstance(n, Integral) for n in tokens)
    return as_token_ids([[int(n) for n in tokens]] if flat else tokens)


def one_prompt(tokens: Any) -> mx.array:
    """`[1, tokens]`."""
    ids = as_batch(tokens)
    if len(ids) != 1:
        raise Error(f"This takes one prompt, not a batch of {len(ids)}. Call it once for each.")
    return ids


def encode_all(model: Model, tokenizer: Any, prompts: Prompts, argument: str) -> list[list[int]]:
    """The ids of each prompt, as a `Session` would read it."""
    if isinstance(prompts, str) or not isinstance(prompts, Sequence) or not prompts:
        raise Error(f"`{argument}` must be a list of one or more prompts, not {prompts!r:.60}.")
    encoded = [encode(prompt, tokenizer, model.config, {}) for prompt in prompts]
    if any(each.images for each in encoded):
        raise Error(f"`{argument}` holds an image. Pass text only.")
    return [each.tokens.tolist() for each in encoded]
