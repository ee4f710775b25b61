"""Checks the token ids of a call, without making a decode step wait for the one before."""

from __future__ import annotations

import io
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import Error


def as_token_ids(tokens: Any) -> mx.array:
    """An integer array `[batch, tokens]`, from that or from nested lists."""
    try:
        ids = tokens if isinstance(tokens, mx.array) else mx.array(tokens)
    except (TypeError, ValueError, RuntimeError):
        found = f"{tokens!r:.60}"
    else:
        if ids.ndim == 2 and ids.size and mx.issubdtype(ids.dtype, mx.integer):
            return ids
        found = f"{ids.dtype} of shape {list(ids.shape)}"
    raise Error(
        f"The model takes integer token ids of shape [batch, tokens], not {found}. "
        "For one prompt, pass mx.array([tokenizer.encode(text)])."
    )


def in_vocabulary(tokens: mx.array, size: int, *, wait: bool) -> tuple[mx.array, mx.array | None]:
    """Ids that are safe to look up, and which of them are the caller's own, or None if all are.

    An id outside the vocabulary raises if the host can see it. Unless it may `wait`, the host does
    not look at ids that are still to be computed, such as a token sampled from the last step.
    """
    if wait or not _is_lazy(tokens):
        try:
            mx.eval(tokens)
        except ValueError:
            pass  # Inside the caller's mx.compile, they have no values.
        else:
            ids = np.asarray(tokens)
            if len(unknown := ids[(ids < 0) | (ids >= size)]):
                raise Error(
                    f"There is no token id {unknown[0]}: this model's ids run from 0 to {size - 1}."
                    " Use the tokenizer that came with the model, and pad with a real id."
                )
            return tokens, None
    clipped = mx.clip(tokens.astype(mx.int32), 0, size - 1)
    return clipped, clipped == tokens


def _is_lazy(array: mx.array) -> bool:
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" in graph.getvalue()
