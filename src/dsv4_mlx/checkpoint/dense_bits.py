"""`dense_bits`: rounds the attention and shared-expert matrices as they are loaded.

Every token reads all of them, so at 8 bits they are most of the bytes that bound a Mac's decode.
"""

from __future__ import annotations

import math
import re
from numbers import Integral

import mlx.core as mx

from ..errors import Error
from ..formats.matrix import Affine, Matrix
from .slots import Slot

CHOICES = (4, 5, 6)
_GROUP = 64
_ROUNDED = re.compile(r"layers\.\d+\.(attn\.w(q_a|q_b|kv|o_a|o_b)|ffn\.shared_experts\.w\d)")
"""Not the compressors or the indexer, which decide what is cached and which rows are picked."""


def checked(bits: object) -> int | None:
    if bits is None:
        return None
    if not isinstance(bits, Integral) or bits not in CHOICES:
        raise Error(
            f"dense_bits is {bits!r:.60}. Give 4, 5 or 6, or None to keep the weights as stored."
        )
    return int(bits)


def rounds(slot: Slot) -> bool:
    """Whether this is a matrix of the kind that is rounded."""
    return bool(_ROUNDED.fullmatch(slot.path)) and slot.shape[-1] % _GROUP == 0


def format_for(slot: Slot, nbytes: int, bits: int, dtype: mx.Dtype) -> Affine | None:
    """What a matrix that is stored in `nbytes` is rounded to, or None if it stays as it is.

    Scales have the activations' type, since MLX's own matmuls take no other.
    """
    # A second rounding always costs accuracy, so it must save at least a bit a weight.
    saved = 8 * nbytes / math.prod(slot.shape) - (bits + 32 / _GROUP)
    return Affine(bits, _GROUP, dtype) if saved >= 1 else None


def rounded(matrix: Matrix, format: Affine) -> Matrix:
    codes, *levels = mx.quantize(matrix.dequantize(), **format.quantization)
    return Matrix(format, (codes, *(plane.astype(format.dtype) for plane in levels)))
