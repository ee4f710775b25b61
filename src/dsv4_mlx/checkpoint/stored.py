"""Recognises how a parameter is stored, and repacks it without loss into a `WeightFormat`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ..errors import Error
from ..formats.blocks import GGUF_FORMATS
from ..formats.matrix import (
    DTYPES,
    PLANES,
    Dense,
    Matrix,
    Microscaled,
    Nvfp4,
    Planes,
    WeightFormat,
    mlx_format,
)
from .tensors import Reader, Tensor

Shape = tuple[int, ...]
Members = dict[str, list[Tensor]]
"""By plane (`weight`, `scales`...): one tensor, or one for each matrix of a stack."""
Require = Callable[[mx.array, str], None]
"""Takes a lazy check of a tensor's values, and the error message for when it is false."""

FLOATS = ("F32", "F16", "BF16")
_MX_GROUP = 32
"""Values per scale in the microscaled formats."""
_TILES = ((1, 32), (128, 128), (32, 32), (1, 128))
"""The rows and columns that one of DeepSeek's scales may cover."""
_GLOBAL_SCALES = {"weight_scale_2": 1, "scale": 1, "global_scale": 448 * 6}
"""NVFP4's global scale as NVIDIA, llama.cpp and mlx-lm name it, and what to divide it by. mlx-lm
stores the greatest value that the matrix can hold."""


class ShapeMismatch(Exception):
    """Tensors of a supported kind that cannot hold a parameter of the wanted shape."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


@dataclass(frozen=True)
class Stored:
    """A parameter's tensors. This base class is for those that need no repacking."""

    members: Members
    shape: Shape
    """Of the dequantised parameter."""
    format: WeightFormat

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for plane in self.members.values() for tensor in plane]

    @property
    def name(self) -> str:
        return self.members["weight"][0].name

    @property
    def verbatim(self) -> list[str]:
        """The member that each plane is a plain copy of; none if any plane is repacked."""
        return [plane for plane in PLANES if plane in self.members] if type(self) is Stored else []

    def read(self, read: Reader, require: Require) -> Matrix:
        return Matrix(self.format, tuple(map(mx.contiguous, self._planes(read, require))))

    def _planes(self, read: Reader, require: Require) -> Planes:
        planes = [plane for plane in PLANES if plane in self.members]
        return tuple(self._rows(read, p, DTYPES[self.members[p][0].type]) for p in planes)

    def _rows(self, read: Reader, plane: str, dtype: mx.Dtype) -> mx.array:
        """Read a plane that has one row for each row of the parameter."""
        tensors, rows = self.members[plane], self.shape[:-1]
        width = sum(tensor.nbytes for tensor in tensors) // math.prod(rows) // dtype.size
        return read(tensors, dtype, (*rows, width))


@dataclass(frozen=True)
class Ones(Stored):
    """A factor that the writer multiplied into another parameter, whose tensors these are."""

    def read(self, read: Reader, require: Require) -> Matrix:
        return Matrix(Dense(mx.float32), (mx.ones(self.shape),))


@dataclass(frozen=True)
class _Tiled(Stored):
    """DeepSeek's FP8 and FP4, with one power-of-two scale per tile.

    The codes are those of mxfp8 and mxfp4. Repeating each scale for every 32 values gives the rest.
    """

    tile: tuple[int, int]

    @property
    def verbatim(self) -> list[str]:
        plain = self.tile == (1, _MX_GROUP) and self.members["scale"][0].type not in FLOATS
        return ["weight", "scale"] if plain else []

    def _planes(self, read: Reader, require: Require) -> Planes:
        tensors, weight = self.members["scale"], self.members["weight"][0]
        shape = (len(tensors) * math.prod(tensors[0].shape[:-2]), *tensors[0].shape[-2:])
        if tensors[0].type in FLOATS:
            scales = read(tensors, DTYPES[tensors[0].type], shape).astype(mx.float32)
            bits = scales.view(mx.uint32)
            require(
                ((bits & 0x807FFFFF) == 0).all(),
                f"{tensors[0].name} holds scales that are not powers of two, as DeepSeek's are. "
                "Use the official release, or a conversion that keeps its scales.",
            )
            scales = (bits >> 23).astype(mx.uint8)
        else:
            scales = read(tensors, mx.uint8, shape)
        if self.tile != (1, _MX_GROUP):
            scales = mx.repeat(mx.repeat(scales, self.tile[1] // _MX_GROUP, 2), self.tile[0], 1)
            scales = scales[:, : weight.shape[-2], : self.shape[-1] // _MX_GROUP]
        return self._rows(read, "weight", mx.uint32), scales.reshape(*self.shape[:-1], -1)


@dataclass(frozen=True)
class _GgufBlocks(Stored):
    """A quantised GGUF tensor, whose blocks interleave scales and codes."""

    @property
    def verbatim(self) -> list[str]:
        return ["weight"] if self.format.as_in_gguf else []

    def _planes(self, read: Reader, require: Require) -> Planes:
        return self.format.from_gguf(self._rows(read, "weight", mx.uint8))


@dataclass(frozen=True)
class _GloballyScaled(Stored):
    """NVFP4 with a global scale for each matrix.

    `input_scale` is for quantising activations to FP4, which is not done here, so it is not read.
    """

    plane: str
    """Which of `_GLOBAL_SCALES` it has."""

    def _planes(self, read: Reader, require: Require) -> Planes:
        if self.members["weight"][0].type == "NVFP4":
            planes = self.format.from_gguf(self._rows(read, "weight", mx.uint8))
        else:
            scales = "scales" if "scales" in self.members else "weight_scale"
            planes = self._rows(read, "weight", mx.uint32), self._rows(read, scales, mx.uint8)
        tensors, rows = self.members[self.plane], self.shape[:-1]
        count = len(tensors) * math.prod(tensors[0].shape)
        factors = read(tensors, DTYPES[tensors[0].type], (count,)).astype(mx.float32)
        each_row = mx.repeat(factors / _GLOBAL_SCALES[self.plane], math.prod(rows) // count)
        return *planes, each_row.reshape(*rows, 1)


def recognise(members: Members, shape: Shape) -> Stored:
    """Work out from types and shapes how `members` hold values of `shape`."""
    weight, planes = members["weight"][0], set(members) - {"weight"}
    rows = weight.shape[:-1] if len(members["weight"]) == 1 else (shape[0], *weight.shape[:-1])
    # Attention's grouped output projection (wo_a) is usually stored as one tall matrix.
    tall = len(shape) == 3 and rows == (shape[0] * shape[1],)
    if not weight.shape or not (rows == shape[:-1] or tall):
        raise ShapeMismatch(weight)
    if stored := _globally_scaled(members, shape):
        return stored
    if planes == {"scale"} and weight.type in ("F8_E4M3", "I8", "U8") and len(shape) > 1:
        return _tiled(members, shape)
    if weight.type == "U32" and planes in ({"scales"}, {"scales", "biases"}):
        return _mlx_quantized(members, shape)
    if planes or weight.type in ("F8_E4M3", "F8_E8M0", "I8", "U8", "U32"):
        beside = " and ".join(members[plane][0].name for plane in sorted(planes)) or "no scales"
        raise Error(
            f"{weight.name} has type {weight.type} and comes with {beside}, which is not a "
            "supported format. Check that the checkpoint is complete."
        )
    if weight.shape[-1] != shape[-1]:
        raise ShapeMismatch(weight)
    if weight.type in GGUF_FORMATS:
        return _GgufBlocks(members, shape, GGUF_FORMATS[weight.type])
    if weight.type not in DTYPES:
        raise Error(f"{weight.name} has type {weight.type}, which is not supported.")
    return Stored(members, shape, Dense(DTYPES[weight.type]))


def _globally_scaled(members: Members, shape: Shape) -> Stored | None:
    weight, planes = members["weight"][0], set(members) - {"weight", "input_scale"}
    # The names of the global and the blocks' scales, and how many values an element holds.
    plane, blocks, packed = {
        "U8": ("weight_scale_2", ["weight_scale"], 2),
        "U32": ("global_scale", ["scales"], 8),
        "NVFP4": ("scale", [], 1),
    }.get(weight.type, ("", [], 0))
    if planes != {plane, *blocks}:
        return None
    if weight.shape[-1] * packed != shape[-1] or shape[-1] % 16:
        raise ShapeMismatch(weight)
    for scales in (members[name][0] for name in blocks):
        fits = scales.shape == (*weight.shape[:-1], shape[-1] // 16)
        if not fits or scales.type not in ("F8_E4M3", "U8"):
            raise ShapeMismatch(scales)
    factor = members[plane][0]
    if factor.type not in FLOATS or math.prod(factor.shape) not in (1, *weight.shape[:-2]):
        raise ShapeMismatch(factor)
    return _GloballyScaled(members, shape, Nvfp4(scaled=True), plane)


def _tiled(members: Members, shape: Shape) -> Stored:
    weight, scale, columns = members["weight"][0], members["scale"][0], shape[-1]
    # `mx.load` reports FP8 as U8, so there only the width tells it from FP4.
    fp8 = weight.type == "F8_E4M3" or (weight.type == "U8" and weight.shape[-1] == columns)
    bits = 8 if fp8 else 4
    if weight.shape[-1] * 8 != columns * bits or columns % _MX_GROUP:
        raise ShapeMismatch(weight)
    if scale.type not in (*FLOATS, "F8_E8M0", "U8"):
        raise Error(f"{scale.name} has type {scale.type}. Use a checkpoint with E8M0 scales.")
    for tile in _TILES:
        counts = (-(-weight.shape[-2] // tile[0]), -(-columns // tile[1]))
        if scale.shape == (*weight.shape[:-2], *counts):
            return _Tiled(members, shape, Microscaled(bits), tile)
    raise ShapeMismatch(scale)


def _mlx_quantized(members: Members, shape: Shape) -> Stored:
    weight, scales, columns = members["weight"][0], members["scales"][0], shape[-1]
    bits, spare = divmod(weight.shape[-1] * 32, columns)
    if spare or bits not in (2, 3, 4, 5, 6, 8):
        raise ShapeMismatch(weight)
    groups = [g for g in (16, 32, 64, 128) if scales.shape == (*weight.shape[:-1], columns / g)]
    if not groups:
        raise ShapeMismatch(scales)
    (group,) = groups
    dtype = DTYPES.get(scales.type)
    if dtype is not None and (format := mlx_format(bits, group, dtype, "biases" in members)):
        wanted = (scales.shape, scales.type)
        if format == Nvfp4(scaled=True):
            wanted = ((*scales.shape[:-1], 1), "F32")
        for biases in members.get("biases", ()):
            if (biases.shape, biases.type) != wanted:
                raise ShapeMismatch(biases)
        return Stored(members, shape, format)
    raise Error(
        f"{weight.name} has {bits}-bit codes in groups of {group}, {scales.type} scales and "
        f"{'' if 'biases' in members else 'no '}biases, which is not "
        "supported. Use a complete checkpoint in MLX's affine, mxfp4, mxfp8 or nvfp4 format."
    )
