"""Linear modules, and the bridge from modules to the ops that multiply by them.

MLX's own formats live in MLX's and mlx-lm's own classes, so that their tools recognise them. A
LoRA adapter's update is added to its base's product. Any other module is simply called.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..backend import Backend
from ..formats.matrix import PLANES, Dense, Matrix, WeightFormat, mlx_format
from ..ops import linear as ops
from ..ops.products import exact_product
from ..ops.rope import rms
from . import adapters
from .adapters import base_of

_QUANTIZED = {
    nn.Linear: nn.QuantizedLinear,
    nn.Embedding: nn.QuantizedEmbedding,
    SwitchLinear: QuantizedSwitchLinear,
}


class Norm(nn.Module):
    """An RMSNorm. Most callers hand its weight to a fused op instead of calling it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = mx.ones((width,))
        self.eps = eps

    def __call__(self, x: mx.array) -> mx.array:
        return rms(x, self.weight, self.eps).astype(x.dtype)


class BlockLinear(nn.Module):
    """A matrix, an expert stack or an embedding in a format that MLX has no module for."""

    format: WeightFormat

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.format, tuple(self[plane] for plane in PLANES if plane in self))

    def to_lora(self, r: int = 8, scale: float = 20.0, dropout: float = 0.0) -> nn.Module:
        return adapters.adapt(self, self.matrix, r, scale, dropout)

    def __call__(self, x: mx.array, ids: mx.array | None = None, **_: Any) -> mx.array:
        matrix = self.matrix
        if ids is None:
            return exact_product(x, matrix).astype(x.dtype)
        rows = mx.broadcast_to(x, (*ids.shape, 1, x.shape[-1])).flatten(0, -2)
        out = exact_product(rows, matrix, ids.flatten()).astype(x.dtype)
        return out.reshape(*ids.shape, 1, -1)


def module_for(matrix: Matrix, kind: type[nn.Module]) -> nn.Module:
    """A module around `matrix`, in the role of nn.Linear, nn.Embedding or SwitchLinear."""
    format = matrix.format
    settings: dict[str, Any] = {}
    if quantization := format.quantization:
        kind, settings = _QUANTIZED[kind], {"biases": None, "global_scale": None, **quantization}
    elif format.quantized:
        kind, settings = BlockLinear, {"format": format}
    # The constructors would draw and quantise random weights only to have them replaced.
    module = nn.Module.__new__(kind)
    nn.Module.__init__(module)
    for name, value in (settings | dict(zip(PLANES, matrix.planes, strict=False))).items():
        setattr(module, name, value)
    if kind is nn.QuantizedEmbedding:
        module.num_embeddings = matrix.rows
        module.dims = module.scales.shape[-1] * module.group_size
    if format.quantized:
        module.freeze()
    return module


def matrix_of(module: nn.Module) -> Matrix | None:
    """The matrix that `module` multiplies by, or None if it does anything more than that."""
    kind = type(module)
    format: WeightFormat | None = None
    if kind in _QUANTIZED:
        format = Dense(module.weight.dtype)
    elif kind is BlockLinear:
        format = module.format
    elif kind in _QUANTIZED.values():
        biases = module.get("biases") is not None
        format = mlx_format(module.bits, module.group_size, module.scales.dtype, biases)
    if format is None or "bias" in module or module.get("global_scale") is not None:
        return None
    return Matrix(format, tuple(module[p] for p in PLANES if module.get(p) is not None))


def project(
    backend: Backend,
    x: mx.array,
    modules: Sequence[nn.Module] = (),
    *,
    precise: Sequence[nn.Module] = (),
    norm: Norm | None = None,
) -> list[mx.array]:
    """Apply linear modules to one input, in as few launches as possible.

    The outputs of `modules` come first, in the type of `x`; then those of `precise`, in float32.
    """
    results = [x.dtype] * len(modules) + [mx.float32] * len(precise)
    modules = [*modules, *precise]
    matrices = (matrix_of(base_of(module)) for module in modules)
    plain = {n: matrix for n, matrix in enumerate(matrices) if matrix is not None}
    outputs = ops.project(
        backend,
        x,
        list(plain.values()),
        [results[n] for n in plain],
        None if norm is None else (norm.weight, norm.eps),
    )
    done = dict(zip(plain, outputs, strict=True))
    if norm is not None and any(matrix_of(module) is None for module in modules):
        x = norm(x)
    return [
        adapters.adapted(module, x, done[n]) if n in done else module(x).astype(results[n])
        for n, module in enumerate(modules)
    ]


def project_groups(backend: Backend, x: mx.array, stack: nn.Module, groups: int) -> mx.array:
    """`x: [..., groups * columns]`, each group by its matrix -> `[..., groups * rows]`."""
    matrix = matrix_of(base_of(stack))
    if matrix is not None and base_of(stack) is stack:
        return ops.project_groups(backend, x, matrix)
    grouped = x.reshape(-1, groups, x.shape[-1] // groups)
    if matrix is not None:
        base = ops.project_groups(backend, grouped.flatten(1), matrix)
        out = adapters.adapted_groups(stack, grouped, base)
    else:
        out = stack(grouped.swapaxes(0, 1), mx.arange(groups)).swapaxes(0, 1).astype(x.dtype)
    return out.reshape(*x.shape[:-1], -1)


def project_experts(
    backend: Backend, x: mx.array, stack: nn.Module, ids: mx.array, *, ordered: bool
) -> mx.array:
    """Multiply row i of `x` by expert `ids[i]`."""
    if (matrix := matrix_of(base_of(stack))) is not None:
        y = ops.project_experts(backend, x, matrix, ids, ordered=ordered)
        return adapters.adapted_experts(stack, x, ids, y)
    return stack(x[:, None], ids, sorted_indices=ordered)[:, 0].astype(x.dtype)


def look_up(table: nn.Module, tokens: mx.array, dtype: mx.Dtype) -> mx.array:
    """The rows of an embedding table."""
    if (matrix := matrix_of(base_of(table))) is None:
        return table(tokens).astype(dtype)
    return adapters.adapted_rows(table, tokens, matrix.select(tokens).dequantize()).astype(dtype)
