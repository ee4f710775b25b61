"""mlx-lm's LoRA modules, taken apart so that the matrix under one still runs on our kernels."""

from __future__ import annotations

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear

from ..errors import Error
from ..formats.matrix import Matrix


class _GgufFusing(nn.Module):
    """Replaces mlx-lm's `fuse`, which would treat a GGUF matrix's packed bytes as its values."""

    def fuse(self, dequantize: bool = False) -> nn.Module:
        if not dequantize:
            raise Error(
                f"An adapter cannot be fused into {self.linear.format.label} weights. "
                "Keep it as an adapter, or pass dequantize=True."
            )
        weight = self.linear.matrix.dequantize()
        *stack, rows, columns = weight.shape
        if stack:
            fused = SwitchLinear(columns, rows, stack[0], bias=False)
            change = self.lora_b @ self.lora_a
        else:
            fused = nn.Linear(columns, rows, bias=False)
            change = (self.lora_a @ self.lora_b).T
        fused.weight = (weight + self.scale * change).astype(mx.bfloat16)
        return fused


class BlockLoRA(_GgufFusing, LoRALinear):
    pass


class BlockSwitchLoRA(_GgufFusing, LoRASwitchLinear):
    pass


_ADAPTERS = (LoRALinear, LoRASwitchLinear, BlockLoRA, BlockSwitchLoRA)


def adapt(module: nn.Module, matrix: Matrix, r: int, scale: float, dropout: float) -> nn.Module:
    """A new adapter around `module`, which holds `matrix` in one of GGUF's block formats."""
    *stack, rows, columns = matrix.dequantize().shape
    kind = BlockSwitchLoRA if stack else BlockLoRA
    adapter = kind(columns, rows, *stack, r=r, scale=scale, dropout=dropout)
    adapter.linear = module
    return adapter


def base_of(module: nn.Module) -> nn.Module:
    """The module under an adapter; any other module is its own base."""
    return module.linear if type(module) in _ADAPTERS else module


def adapted(module: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    """`module(x)`, given its base's output `y`. A stack takes `[stack, tokens, columns]`."""
    if type(module) not in _ADAPTERS:
        return y
    a, b = module.lora_a, module.lora_b
    if a.ndim == 3:
        a, b = a.swapaxes(1, 2), b.swapaxes(1, 2)
    return y + (module.scale * (module.dropout(x) @ a @ b)).astype(y.dtype)


def adapted_groups(stack: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    """As `adapted`, for `x: [tokens, groups, columns]` and `y: [tokens, groups * rows]`."""
    if type(stack) not in _ADAPTERS:
        return y
    by_group = mx.unflatten(y, 1, (x.shape[1], -1)).swapaxes(0, 1)
    return adapted(stack, x.swapaxes(0, 1), by_group).swapaxes(0, 1).flatten(1)


def adapted_experts(stack: nn.Module, x: mx.array, ids: mx.array, y: mx.array) -> mx.array:
    """As `adapted`, where row i of `x` was routed to expert `ids[i]`."""
    if type(stack) not in _ADAPTERS:
        return y
    z = stack.dropout(x)[:, None]
    for factor in (stack.lora_a, stack.lora_b):
        z = mx.gather_mm(z, factor.swapaxes(1, 2), rhs_indices=ids)
    return y + (stack.scale * z[:, 0]).astype(y.dtype)


def adapted_rows(table: nn.Module, tokens: mx.array, rows: mx.array) -> mx.array:
    """As `adapted`, for rows that were looked up in an embedding table."""
    if type(table) not in _ADAPTERS:
        return rows
    return rows + table.scale * (table.dropout(table.lora_b.T[tokens]) @ table.lora_a.T)
