"""The places in a `Model` that a checkpoint fills, and the type that each one needs."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear

from ..formats.adjacent import can_be_adjacent, make_adjacent
from ..formats.matrix import Dense, Matrix
from ..layers.linear import module_for
from ..models.v41.vision import Projection

_MATRICES = (nn.Linear, nn.Embedding, SwitchLinear)


class Slot(NamedTuple):
    path: str
    """As `names.place_of` gives it."""
    shape: tuple[int, ...]
    kind: type[nn.Module] | None
    """The role of a matrix that may stay quantised; None for a plain array."""
    owner: nn.Module
    key: str

    @property
    def routed(self) -> bool:
        return ".ffn.experts." in self.path

    def settle(self, matrix: Matrix) -> Matrix:
        """`matrix` in a type that this slot's ops take."""
        if self.kind is not None:
            return matrix
        if self.key == "tid2eid":
            return Matrix(Dense(mx.int32), (matrix.planes[0].astype(mx.int32),))
        if isinstance(matrix.format, Dense) and (
            self.path.endswith(".gate")
            or isinstance(self.owner, Projection)
            or (self.key == "fn" and matrix.format.dtype == mx.float16)
        ):
            return matrix
        return Matrix(Dense(mx.float32), (matrix.dequantize(),))

    def fill(self, matrix: Matrix) -> Matrix:
        """Put a settled matrix into the model. Returns it as the model holds it, maybe lazy."""
        # Copying the routed experts too would slow loading, for a fifth of the gain.
        if (
            self.path.startswith(("layers.", "mtp."))
            and not self.routed
            and can_be_adjacent(matrix)
        ):
            matrix = make_adjacent(matrix)
        self.owner[self.key] = module_for(matrix, self.kind) if self.kind else matrix.planes[0]
        return matrix


def slots_of(module: nn.Module, prefix: str = "") -> list[Slot]:
    """The slots of a model as it was constructed, whose placeholders give the shapes."""
    slots = []
    for key, value in module.items():
        if isinstance(value, _MATRICES):
            slots.append(Slot(prefix + key, value.weight.shape, type(value), module, key))
        elif isinstance(value, mx.array):
            path = (prefix + key).removesuffix(".weight")
            slots.append(Slot(path, value.shape, None, module, key))
        elif isinstance(value, nn.Module):
            slots += slots_of(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for number, item in enumerate(value):
                if isinstance(item, nn.Module):
                    slots += slots_of(item, f"{prefix}{key}.{number}.")
    return slots
