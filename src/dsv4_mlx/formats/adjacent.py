"""Keeps a matrix's codes, scales and biases one after another in a single buffer.

Each argument of a launch costs the host about a microsecond, and an affine model's decode step has
a thousand scales and biases. The planes stay ordinary arrays, which are views of the buffer, so
MLX's ops and mlx-lm's tools see no difference. A kernel is given the buffer instead, until any of
the planes is replaced or edited.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx

from .identity import same_arrays
from .matrix import Matrix, Planes


class _Made(NamedTuple):
    buffer: mx.array
    """uint32, with the matrix's leading shape."""
    handles: Planes


_made: dict[int, _Made] = {}
"""By the `id` of a matrix's first plane, for as long as that lives."""


def can_be_adjacent(matrix: Matrix) -> bool:
    """Whether it has several planes, and each would start as aligned as MLX's own arrays do."""
    planes = matrix.planes
    return len(planes) > 1 and not any(p.nbytes % 16 or _row_bytes(p) % 4 for p in planes)


def make_adjacent(matrix: Matrix) -> Matrix:
    """The same values. The planes are lazy, and evaluating them copies the matrix once."""
    if len(matrix.planes) == 1:
        return matrix
    parts = [plane.view(mx.uint32).flatten() for plane in matrix.planes]
    buffer = mx.concatenate(parts).reshape(*matrix.planes[0].shape[:-1], -1)
    starts = accumulate((part.size for part in parts), initial=0)
    planes = tuple(
        buffer.flatten()[start : start + part.size].view(plane.dtype).reshape(plane.shape)
        for plane, part, start in zip(matrix.planes, parts, starts, strict=False)
    )
    _made[id(planes[0])] = _Made(buffer, tuple(map(copy.copy, planes)))
    weakref.finalize(planes[0], _made.pop, id(planes[0]))
    return Matrix(matrix.format, planes)


def are_adjacent(matrices: Iterable[Matrix]) -> bool:
    """Whether some have several planes, and all of those are as `make_adjacent` left them."""
    handles: list[mx.array] = []
    planes: list[mx.array] = []
    for matrix in matrices:
        if len(matrix.planes) > 1:
            made = _made.get(id(matrix.planes[0]))
            if made is None or len(made.handles) != len(matrix.planes):
                return False
            handles += made.handles
            planes += matrix.planes
    return bool(planes) and same_arrays(handles, planes)


def bind_adjacent(matrix: Matrix, name: str, rows: str) -> tuple[dict[str, mx.array], str]:
    """As `Matrix.bind`, with one input. `rows` is the Metal expression for all the stack's rows."""
    if len(matrix.planes) == 1:
        return matrix.bind(name)
    weights, scales = map(_row_bytes, matrix.planes[:2])
    buffer = _made[id(matrix.planes[0])].buffer
    return {f"{name}w": buffer}, f"dsv4::planes_in({name}w, {rows}, {weights}, {scales})"


def _row_bytes(plane: mx.array) -> int:
    return plane.shape[-1] * plane.itemsize
