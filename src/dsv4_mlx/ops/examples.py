"""Example inputs that several ops' checks share."""

from __future__ import annotations

import mlx.core as mx

from ..backend import Size
from ..config import Rope
from ..formats.draw import Draw
from .cursor import make_cursor
from .rope import cos_sin_at


def random_cos_sin(draw: Draw, *shape: int) -> mx.array:
    return cos_sin_at(Rope(10000.0), draw.integers(0, 1000, *shape))


def ragged_cursor(size: Size) -> mx.array:
    """Row 0 is at `size.context`; the others are near the start and end in padding."""
    offsets = [size.context] + [min(row, size.context) for row in range(size.batch - 1)]
    lengths = [size.tokens] + [max(size.tokens - row, 0) for row in range(1, size.batch)]
    return make_cursor(offsets, lengths)
