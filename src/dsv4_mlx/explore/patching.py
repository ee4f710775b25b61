"""Activation patching, swept over layers and positions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from ..errors import Error
from ..models import Model
from ..progress import bar
from .backward import Metric, score
from .catalog import KINDS, editable_names, name_of, split
from .editing import Edit, edit
from .lookup import index_in
from .prompts import TokenIds, one_prompt
from .recording import record
from .trace import Trace

_BATCH_TOKENS = 256
"""Patches of a short prompt run side by side in one batch, of up to this many tokens."""


@dataclass(frozen=True)
class Sweep:
    """The metric after each patch. `dsv4_mlx.plot.patching` draws it."""

    scores: mx.array
    """`[names, positions]`."""
    names: list[str]
    positions: list[int]
    tokens: list[int]
    """The ids of the prompt that was patched."""
    unpatched: float
    """The metric of that prompt as it is."""
    source: float
    """The metric of the prompt that the values came from."""

    @property
    def recovered(self) -> mx.array:
        """The scores on a scale from 0, for `unpatched`, to 1, for `source`."""
        if self.source == self.unpatched:
            raise Error(
                "The metric is the same for both prompts, so there is nothing to recover. "
                "Choose one that tells them apart, or read `scores`."
            )
        return (self.scores - self.unpatched) / (self.source - self.unpatched)


def patching_sweep(
    model: Model,
    source: TokenIds,
    tokens: TokenIds,
    metric: Metric,
    pattern: str = "layers.*.streams",
    *,
    positions: Iterable[int] | None = None,
) -> Sweep:
    """Run `tokens` once for each name and position, with that one value taken from `source`.

    Args:
        source, tokens: The ids of two prompts of equal length.
        metric: From logits `[1, tokens, vocabulary]` to one number.
        pattern: The names to patch. In V4.1, `streams` brings its layer's `ffn.read` along.
        positions: Those to patch, from the end if negative. By default all.
    """
    names = editable_names(model, pattern)
    source, tokens = one_prompt(source), one_prompt(tokens)
    if (count := tokens.size) != source.size:
        raise Error(
            f"The source has {source.size} tokens and the other prompt {count}, so their positions "
            "do not correspond. Choose words that take the same number of tokens."
        )
    if positions is not None and not isinstance(positions, Iterable):
        raise Error(f"positions is {positions!r}. Give a list, such as [-1] or range(4, 9).")
    given = range(count) if positions is None else np.array(list(positions)).tolist()
    chosen = [index_in(count, position, "position", "the prompt") for position in given]

    together = {name: _patched_with(model, name) for name in names}
    with record(
        model, *{n for each in together.values() for n in each}, max_bytes=math.inf
    ) as kept:
        source_score = float(score(metric, model(source)))
    unpatched = float(score(metric, model(tokens)))

    # Before the prompts first differ their values are equal, so a patch there changes nothing.
    first = min(np.flatnonzero(np.array(source != tokens)), default=count)
    columns = [column for column, position in enumerate(chosen) if position >= first]
    scores = np.full((len(names), len(chosen)), unpatched, np.float32)
    size = max(1, _BATCH_TOKENS // count)
    with bar("Patching", len(names) * len(columns), "patch") as progress:
        for line, name in zip(scores, names, strict=True):
            for start in range(0, len(columns), size):
                batch = columns[start : start + size]
                at = mx.array([chosen[column] for column in batch])
                with edit(model, {each: _patch(kept, each, at) for each in together[name]}):
                    logits = model(mx.repeat(tokens, len(batch), axis=0))
                line[batch] = mx.stack([score(metric, row[None]) for row in logits])
                progress.update(len(batch))
    ids = np.array(tokens)[0].tolist()
    return Sweep(mx.array(scores), names, chosen, ids, unpatched, source_score)


def _patched_with(model: Model, name: str) -> list[str]:
    """V4.1's state between layers is the streams and the weights with which they are next read."""
    layer, kind = split(name)
    lagged = kind == "streams" and model.config.plan(layer).lagged
    return [name, name_of(layer, "ffn.read")] if lagged else [name]


def _patch(trace: Trace, name: str, at: mx.array) -> Edit:
    """An edit that gives batch row b the trace's value at position `at[b]`."""
    layer, kind = split(name)
    ratio = trace.config.plan(layer).ratio if KINDS[kind].by_row else 1
    return partial(_replace, trace[name][0], ratio, at)


def _replace(
    source: mx.array, ratio: int, at: mx.array, value: mx.array, positions: mx.array
) -> mx.array:
    # A prompt's early chunks have scores for fewer compressed rows than the whole trace has.
    taken = source[mx.maximum(positions, 0) // ratio][..., : value.shape[-1]]
    here = (positions == at[:, None]).reshape(*positions.shape, *[1] * (value.ndim - 2))
    return mx.where(here, taken, value)
