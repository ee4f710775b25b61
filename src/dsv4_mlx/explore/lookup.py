"""Finds in a trace what a figure or the logit lens needs, or says what to record."""

from __future__ import annotations

from numbers import Integral

import numpy as np

from ..errors import Error
from .catalog import KINDS, name_of
from .trace import Trace


def layers_with(trace: Trace, *kinds: str) -> list[int]:
    """The layers for which the trace has each of `kinds` that applies to the layer."""
    if not isinstance(trace, Trace):
        raise Error(
            f"This needs a trace, not a {type(trace).__name__}. "
            "Pass the one from `with dsv4_mlx.record(model, ...) as trace`."
        )
    if not trace._passes:
        raise Error("This trace is empty. Call the model inside the `with` block.")
    found = []
    for layer, plan in enumerate(trace.config.plans):
        held = [name_of(layer, kind) in trace for kind in kinds if KINDS[kind].occurs_in(plan)]
        if held and all(held):
            found.append(layer)
    if not found:
        patterns = ", ".join(f'"{name_of("*", kind)}"' for kind in kinds)
        raise Error(f"The trace lacks values that this needs. Use record(model, {patterns}).")
    return found


def one_layer(trace: Trace, layer: int | None, *kinds: str) -> int:
    """Choose among `layers_with`. By default the first with an indexer, or else the first."""
    found = layers_with(trace, *kinds)
    if layer is None:
        return next((n for n in found if trace.config.plan(n).indexed), found[0])
    if not isinstance(layer, Integral) or layer not in found:
        raise Error(
            f"The trace has no {' with '.join(kinds)} for layer {layer!r}. Choose from {found}."
        )
    return layer


def values(trace: Trace, layer: int, kind: str) -> np.ndarray:
    return trace._joined(name_of(layer, kind))


def real_values(trace: Trace, layers: list[int], kind: str) -> list[np.ndarray]:
    """For each layer, `[tokens, ...]` over the whole batch, without padding."""
    real = trace._per_token("positions") >= 0
    return [values(trace, layer, kind)[real] for layer in layers]


def tokens_in(trace: Trace, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """The trace indices of a batch row's tokens, without padding, and their sequence positions."""
    positions = trace._per_token("positions")
    row = positions[index_in(len(positions), batch, "batch row")]
    return np.flatnonzero(row >= 0), row[row >= 0]


def index_in(count: int, index: int, noun: str, holder: str = "the trace") -> int:
    """`index` as a number from 0, if it is one of `count`. A negative one counts from the end."""
    if not isinstance(index, Integral) or not -count <= index < count:
        advice = f"Choose from 0 to {count - 1}." if count else "Record a longer text."
        raise Error(f"There is no {noun} {index!r}: {holder} has {count}. {advice}")
    return index % count
