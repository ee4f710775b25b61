"""ds4's 2-bit recipe: which GGUF type each parameter gets, and its bytes in that type."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ..checkpoint.names import gguf_name
from ..checkpoint.slots import Slot
from ..checkpoint.tensors import Tensor
from ..errors import Error
from ..formats.blocks import block_size
from ..formats.matrix import DTYPES, Matrix
from .blocks import QUANTIZERS
from .quantize import DAMPING

# The first pattern that a matrix's path matches gives its type. Vectors stay float32.
_TYPES = {
    r"\.experts\.w2": "Q2_K",
    r"\.experts\.": "IQ2_XXS",
    r"tid2eid": "I32",
    r"embed|compressor|indexer|gate$|fn$": "F16",
    r"": "Q8_0",
}
_SLAB = 1 << 22
"""Values quantised at a time. IQ2_XXS's search takes 128 bytes for each."""


def type_of(slot: Slot) -> str:
    if len(slot.shape) == 1:
        return "F32"
    return next(kind for path, kind in _TYPES.items() if re.search(path, slot.path))


def tensor_of(slot: Slot) -> Tensor:
    """How the file lists a parameter."""
    kind, shape = type_of(slot), slot.shape
    if len(shape) == 3 and not slot.routed:
        shape = (shape[0] * shape[1], shape[2])  # wo_a's groups are one tall matrix.
    values, nbytes = block_size(kind)
    if shape[-1] % values:
        raise Error(
            f"{slot.path} has {shape[-1]} columns, which {kind}'s blocks of {values} do not "
            "divide. Convert this model with --mlx-path and --q-bits."
        )
    return Tensor(gguf_name(slot.path), kind, shape, math.prod(shape) // values * nbytes)


def weights_of(squares: np.ndarray) -> np.ndarray:
    """The importance of each column, from the mean squares of its inputs along the last axis."""
    return np.asarray(squares / np.maximum(squares.mean(axis=-1, keepdims=True), 1e-30) + DAMPING)


def encode(matrix: Matrix, tensor: Tensor, squares: np.ndarray | None = None) -> Iterator[mx.array]:
    """The data of `tensor`, in slabs. `squares` is an `importance.diagonal`, for a stack."""
    if tensor.type == "I32" or len(tensor.shape) == 1:
        yield matrix.planes[0].astype(DTYPES[tensor.type])
        return
    stack = matrix if matrix.planes[0].ndim == 3 else matrix.select(None)
    count, columns = len(stack.planes[0]), tensor.shape[-1]
    weights = mx.ones((count, columns)) if squares is None else mx.array(weights_of(squares))
    step = max(1, _SLAB // columns)
    for number in range(count):
        for start in range(0, stack.rows, step):
            values = stack.select((number, slice(start, start + step))).dequantize()
            if tensor.type in QUANTIZERS:
                data = QUANTIZERS[tensor.type](values, weights[number])
            else:
                data = values.astype(DTYPES[tensor.type])
            fits = mx.isfinite(values.astype(mx.float16)).all()
            mx.eval(data, fits)
            if not fits.item():
                raise Error(
                    f"The values for {tensor.name} are not finite in float16. "
                    "Check the source with `dsv4 eval`, and download it again if it is damaged."
                )
            yield data
