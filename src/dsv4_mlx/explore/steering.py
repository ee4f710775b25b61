"""`steer`: takes a direction out of each layer's output, or strengthens it."""

from __future__ import annotations

import hashlib
import math
from contextlib import AbstractContextManager, nullcontext
from numbers import Real

import mlx.core as mx
import numpy as np

from ..cache import Step
from ..errors import Error
from ..hooks import Hook
from ..models import Model
from .attach import Block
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
    steering = Steering(unit_directions(model, directions), scales)
    return Block(model, lambda: steering, None) if steering.acts else nullcontext()


class Steering(Hook):
    def __init__(self, units: np.ndarray, scales: dict[str, float]) -> None:
        self._units = {layer: mx.array(unit) for layer, unit in enumerate(units) if unit.any()}
        scales = {sublayer: scale for sublayer, scale in scales.items() if scale}
        self._scales = {f"{sublayer}.output": scale for sublayer, scale in scales.items()}
        settings = repr(sorted(scales.items())).encode()
        self.salt = hashlib.sha256(settings + units.astype("<f4").tobytes()).hexdigest()

    @property
    def acts(self) -> bool:
        """Steering that does nothing is not attached, so it shares the plain model's caches."""
        return bool(self._units and self._scales)

    def wants(self, layer: int, kind: str) -> bool:
        return layer in self._units and kind in self._scales

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        unit, y = self._units[step.layer], value.astype(mx.float32)
        y = y - self._scales[kind] * (y * unit).sum(axis=-1, keepdims=True) * unit
        return y.astype(value.dtype)
