"""`steer`: takes a direction out of each layer's output, or strengthens it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real

import mlx.core as mx
import numpy as np

from ..errors import Error
from ..models import Model
from ..ops.hyper_mix import Streams
from .attach import Hook, attach, detach
from .directions import SUBLAYERS, Directions, unit_directions


def steer(
    model: Model, directions: Directions, scale: float = 1.0, *, at: str = "ffn"
) -> AbstractContextManager[None]:
    """A `with` block in which each layer's output `y` becomes `y - scale * d * (d . y)`.

    Args:
        directions: `[layers, hidden]`; `[hidden]` for every layer; `{layer: [hidden]}` for some;
            or the path of a file, ours or ds4's. Each `d` is scaled to length 1. Zeros do nothing.
        scale: 0 changes nothing, 1 removes the component, 2 flips it, below 0 strengthens it.
        at: Whose output: `ffn`, `attn` or `both`.
    """
    if at not in (*SUBLAYERS, "both"):
        raise Error(f"There is no output {at!r} to steer. Choose 'ffn', 'attn' or 'both'.")
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise Error(f"The steering scale is {scale!r}. Give a finite number, such as 1 or -0.5.")
    scales = {sublayer: float(scale) for sublayer in SUBLAYERS if at in (sublayer, "both")}
    return _steering(model, Steering(unit_directions(model, directions), scales))


@contextmanager
def _steering(model: Model, steering: Steering) -> Iterator[None]:
    try:
        steering.apply_to(model)
        yield
    finally:
        detach(model, steering)


class Steering(Hook):
    def __init__(self, units: np.ndarray, scales: dict[str, float]) -> None:
        self._units = {layer: mx.array(unit) for layer, unit in enumerate(units) if unit.any()}
        self._scales = {sublayer: scale for sublayer, scale in scales.items() if scale}
        settings = repr(sorted(self._scales.items())).encode()
        self.digest = hashlib.sha256(settings + units.astype("<f4").tobytes()).hexdigest()

    def apply_to(self, model: Model) -> None:
        # Steering that does nothing stays off, so that it shares the unsteered model's caches.
        if self._units and self._scales:
            attach(model, self)

    def tap(self, layer: int, sublayer: str, streams: Streams) -> Streams:
        if layer not in self._units or sublayer not in self._scales:
            return streams
        unit, y = self._units[layer], streams.update.astype(mx.float32)
        y = y - self._scales[sublayer] * (y * unit).sum(axis=-1, keepdims=True) * unit
        return streams._replace(update=y.astype(streams.update.dtype))
