"""`edit`: replaces the values at named hook points with what a function makes of them."""

from __future__ import annotations

import inspect
import math
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from ..cache import Step
from ..config import Config
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from ..runner.gradients import has_values
from .attach import Block
from .catalog import KINDS, editable_names, name_of, split

Edit: TypeAlias = Callable[[mx.array, mx.array], mx.array]

_EXAMPLE = 'edit(model, {"layers.0.attn.heads": lambda value, positions: value * 0})'


def edit(model: Model, edits: Mapping[str, Edit]) -> AbstractContextManager[None]:
    """A `with` block in which the model goes on from `function(value, positions)` at each name.

        def ablate(value, positions):
            value[:, :, 3] = 0
            return value

        with edit(model, {"layers.2.attn.heads": ablate}):
            logits = model(tokens)

    Args:
        edits: Functions by name or pattern, as `record` takes them. Each is called for every chunk
            of tokens that the model reads. `value` is `[batch, tokens, ...]`, and `positions` is
            `[batch, tokens]`: each token's position in its sequence, or -1 for padding. It returns
            a value of the same shape. Where several match one name, they apply in order.
    """
    if not isinstance(edits, Mapping):
        raise Error(f"`edit` takes a dict of functions, not {edits!r:.60}. Try {_EXAMPLE}.")
    functions: dict[tuple[int, str], list[Edit]] = {}
    for pattern, function in edits.items():
        if not _takes_two_arguments(function):
            raise Error(
                f"The edit of {pattern!r} is {function!r:.60}, but it must be a function of the "
                f"value and its positions. Try {_EXAMPLE}."
            )
        for name in editable_names(model, pattern):
            functions.setdefault(split(name), []).append(function)
    return Block(model, lambda: _Editor(model.config, functions), None)


class _Editor(Hook):
    pure = False

    def __init__(self, config: Config, functions: dict[tuple[int, str], list[Edit]]) -> None:
        self._config, self._functions = config, functions
        # Two functions cannot be compared, so no other block may reuse what is read in this one.
        self.salt = uuid.uuid4().hex

    def wants(self, layer: int, kind: str) -> bool:
        return (layer, kind) in self._functions

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        if not value.size:
            return value  # No compressed row is complete yet.
        name, by_row = name_of(step.layer, kind), KINDS[kind].by_row
        ratio = self._config.plan(step.layer).ratio if by_row or kind == "attn.selected" else 0
        positions = step.group_positions(ratio) if by_row else step.positions()
        edited = value
        for function in self._functions[step.layer, kind]:
            # New handles, so that the function may assign into its arguments.
            edited = _shaped_like(value, function(mx.array(edited), mx.array(positions)), name)

        if kind == "attn.selected":
            return _checked_picks(name, value, edited, positions, ratio)
        if kind == "ffn.experts":
            return _checked_experts(name, value, edited, positions, self._config.n_routed_experts)
        if kind == "attn.index_scores":
            # A row that was not scored, such as one in the future, must stay out of the top-k.
            edited = mx.where(value == -math.inf, value, edited)
        if kind in ("attn.index_scores", "ffn.router_logits") and _first(mx.isnan(edited), name):
            raise Error(f"The edit of {name} gave NaN, which cannot be ranked. The lowest is -inf.")
        return edited.astype(value.dtype)


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:
        pass  # A built-in function that does not give its signature.
    return True


def _shaped_like(value: mx.array, result: Any, name: str) -> mx.array:
    if isinstance(result, np.ndarray) and result.dtype.kind in "biuf":
        result = mx.array(result)
    if not isinstance(result, mx.array):
        raise Error(f"The edit of {name} returned {result!r:.60}. Return the value, as an array.")
    if result.shape != value.shape:
        raise Error(
            f"The edit of {name} returned shape {list(result.shape)} for a value of shape "
            f"{list(value.shape)}, which is [batch, {KINDS[split(name)[1]].axes}]. Keep the shape. "
            "While generating, a function sees a few tokens at a time, and `positions` says which."
        )
    if mx.issubdtype(value.dtype, mx.integer) and not mx.issubdtype(result.dtype, mx.integer):
        raise Error(f"{name} holds ids, but its edit returned {result.dtype}. Return integers.")
    return result


def _checked_picks(
    name: str, before: mx.array, picks: mx.array, positions: mx.array, ratio: int
) -> mx.array:
    picks = mx.where(positions[..., None] < 0, before, picks.astype(mx.int64))
    complete = (positions + 1) // ratio
    wrong = (positions[..., None] >= 0) & ((picks < -1) | (picks >= complete[..., None]))
    if at := _first(wrong, name):
        row, count = picks[at].item(), int(complete[at[:2]])
        choices = f"Pick from 0 to {count - 1}, or -1" if count else "It can only have -1"
        raise Error(
            f"The edit of {name} picks row {row} for position {positions[at[:2]].item()}, but that "
            f"row {'does not exist' if int(picks[at]) < 0 else 'lies in the future'}. {choices} "
            f"for none: a token sees the first (position + 1) // {ratio} rows."
        )
    return picks.astype(before.dtype)


def _checked_experts(
    name: str, before: mx.array, experts: mx.array, positions: mx.array, count: int
) -> mx.array:
    experts = mx.where(positions[..., None] < 0, before, experts.astype(mx.int64))
    if at := _first((experts < 0) | (experts >= count), name):
        raise Error(
            f"The edit of {name} chooses expert {experts[at].item()} for position "
            f"{positions[at[:2]].item()}, but the ids run from 0 to {count - 1}. To drop an "
            "expert, set its ffn.expert_weights to 0."
        )
    return experts.astype(before.dtype)


def _first(wrong: mx.array, name: str) -> tuple[int, ...]:
    """The index of the first true element, or () if there is none. It waits for the GPU."""
    if not has_values(wrong):
        raise Error(
            f"An edit of {name} cannot be checked inside mx.compile or mx.vmap. "
            "Call the model outside them."
        )
    found = np.argwhere(np.array(wrong))
    return tuple(found[0].tolist()) if len(found) else ()
