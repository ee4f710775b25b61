"""`steer`: takes a direction out of each layer's output, strengthens it, or adds a vector."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ..cache import Step
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from ..runner.gradients import has_values, in_transformation
from .attach import Block, layers_of
from .catalog import name_of
from .directions import SUBLAYERS, Directions, layer_vectors, unit_directions
from .editing import edit


def steer(
    model: Model,
    directions: Directions,
    scale: float | mx.array = 1.0,
    *,
    at: str = "ffn",
    add: bool = False,
    positions: int | Iterable[int] | None = None,
) -> AbstractContextManager[None]:
    """A `with` block in which each layer's output `y` becomes `y - scale * d * (d . y)`.

    Args:
        directions: `[layers, hidden]`; `[hidden]` for every layer; `{layer: [hidden]}` for some;
            or the path of a file, ours or ds4's. Each `d` is scaled to length 1. Zeros do nothing.
        scale: 0 changes nothing, 1 removes the component, 2 flips it, below 0 strengthens it.
        at: Whose output: `ffn`, `attn` or `both`.
        add: Makes it `y + scale * d` instead, with each `d` at the length that it was given.
        positions: Steers only the tokens at these positions of their sequence.
    """
    if at not in (*SUBLAYERS, "both"):
        raise Error(f"There is no output {at!r} to steer. Choose 'ffn', 'attn' or 'both'.")
    given = _arrays_in([directions, scale])
    differentiating = bool(given) and in_transformation()
    if differentiating and not all(map(has_values, given)):
        raise Error(
            "`steer` cannot check directions or a scale that are inputs of mx.compile or mx.vmap. "
            "Call it outside them, or add the vector with dsv4_mlx.edit."
        )
    number = scale.item() if isinstance(scale, mx.array) and not scale.ndim else scale
    if not isinstance(number, Real) or not math.isfinite(number):
        raise Error(f"The steering scale is {scale!r}. Give a finite number, such as 1 or -0.5.")
    sublayers = [sublayer for sublayer in SUBLAYERS if at in (sublayer, "both")]
    vectors = layer_vectors(model, directions) if add else unit_directions(model, directions)
    chosen = _checked_positions(model, positions)

    if differentiating:
        # Under mx.grad the caller's own arrays must be used, or their gradient would be zero.
        where = None if chosen is None else mx.array(chosen, mx.int32)
        change = partial(_steered, scale=scale, add=add, where=where)
        edits = {
            name_of(layer, f"{sublayer}.output"): partial(change, vector=vector)
            for layer, vector in _differentiable(directions, vectors, add).items()
            for sublayer in sublayers
            if layer in layers_of(model)
        }
        return edit(model, edits)
    steering = Steering(vectors, dict.fromkeys(sublayers, float(number)), bool(add), chosen)
    return Block(model, lambda: steering, None) if steering.acts else nullcontext()


class Steering(Hook):
    """Its salt is a digest of its settings, so equal steering shares caches, on disk too."""

    def __init__(
        self,
        vectors: np.ndarray,
        scales: dict[str, float],
        add: bool = False,
        positions: list[int] | None = None,
    ) -> None:
        vectors = vectors.astype("<f4")
        self._vectors = {layer: mx.array(each) for layer, each in enumerate(vectors) if each.any()}
        scales = {sublayer: scale for sublayer, scale in scales.items() if scale}
        self._scales = {f"{sublayer}.output": scale for sublayer, scale in scales.items()}
        self._add, self._where = add, None if positions is None else mx.array(positions, mx.int32)
        settings = repr(sorted(scales.items()))
        settings += repr((add, positions)) if add or positions is not None else ""
        self.salt = hashlib.sha256(settings.encode() + vectors.tobytes()).hexdigest()

    @property
    def acts(self) -> bool:
        """Steering that does nothing is not attached, so it shares the plain model's caches."""
        return bool(self._vectors and self._scales)

    def wants(self, layer: int, kind: str) -> bool:
        return layer in self._vectors and kind in self._scales

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        vector, scale = self._vectors[step.layer], self._scales[kind]
        return _steered(value, step.positions(), vector, scale, self._add, self._where)


def _steered(
    value: mx.array,
    positions: mx.array,
    vector: mx.array,
    scale: float | mx.array,
    add: bool,
    where: mx.array | None,
) -> mx.array:
    y = value.astype(mx.float32)
    y = y + scale * vector if add else y - scale * (y * vector).sum(axis=-1, keepdims=True) * vector
    if where is not None:
        y = mx.where((positions[..., None] == where).any(axis=-1, keepdims=True), y, value)
    return y.astype(value.dtype)


def _checked_positions(model: Model, positions: Any) -> list[int] | None:
    if positions is None:
        return None
    plain: Any = positions.tolist() if isinstance(positions, mx.array | np.ndarray) else positions
    given = list(plain) if isinstance(plain, Iterable) else [plain]
    limit = model.config.max_position_embeddings
    if not given or not all(isinstance(n, Integral) and 0 <= int(n) < limit for n in given):
        raise Error(
            f"positions is {positions!r:.60}. Give one or more token positions, counted from 0 at "
            "the start of the sequence, such as [3, 4] or range(10)."
        )
    return sorted({int(n) for n in given})


def _arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def _differentiable(directions: Any, values: np.ndarray, add: bool) -> dict[int, mx.array]:
    """Each layer's vector, computed from the caller's arrays. `values` is the same in NumPy."""

    def as_array(given: Any) -> mx.array:
        if isinstance(given, list | tuple) and _arrays_in(given):
            return mx.stack([as_array(part) for part in given])
        return mx.array(given).astype(mx.float32)

    if not _arrays_in(directions):
        return dict(enumerate(as_array(values)))
    if isinstance(directions, Mapping):
        vectors = {int(layer): as_array(vector) for layer, vector in directions.items()}
    else:
        vectors = dict(enumerate(mx.broadcast_to(as_array(directions), values.shape)))
    if add:
        return vectors
    return {n: v / mx.linalg.norm(v) for n, v in vectors.items() if values[n].any()}
