"""Weight matrices in the formats that MLX knows. `kernels/include/weights.h` decodes them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from .draw import Draw

Planes = tuple[mx.array, ...]
"""The weight, then its scales and biases if it has any; each is `[..., rows, something]`."""

KERNEL_TYPES = {mx.float32: "float", mx.bfloat16: "dsv4::Brain", mx.float16: "dsv4::Half"}


class WeightFormat(ABC):
    @property
    @abstractmethod
    def kernel_type(self) -> str:
        """The decoder's name in the kernels."""

    @abstractmethod
    def dequantize(self, planes: Planes) -> mx.array:
        """The exact values, float32 `[..., rows, columns]`."""

    @abstractmethod
    def random(self, draw: Draw, *shape: int) -> Planes:
        """A matrix of `shape` that maps inputs of unit variance to outputs of about the same."""

    def native(self, dtype: mx.Dtype) -> bool:
        """Whether MLX multiplies by this format in `dtype`, without widening either side."""
        return False

    @property
    def codebook(self) -> mx.array | None:
        """uint32 words that the decoder looks values up in."""
        return None


class Matrix(NamedTuple):
    """A matrix `[rows, columns]`, or a stack of them `[count, rows, columns]`."""

    format: WeightFormat
    planes: Planes

    @property
    def rows(self) -> int:
        return self.planes[0].shape[-2]

    def select(self, index: Any) -> Matrix:
        """The same index into every plane."""
        return Matrix(self.format, tuple(plane[index] for plane in self.planes))

    def dequantize(self) -> mx.array:
        return self.format.dequantize(self.planes)

    def bind(self, name: str) -> tuple[dict[str, mx.array], str]:
        """The planes as kernel inputs, and the expression that gathers them in the kernel."""
        inputs = {f"{name}{part}": plane for part, plane in zip("wsb", self.planes, strict=False)}
        names = list(inputs)
        names += names[-1:] * (3 - len(names))
        return inputs, f"dsv4::planes_of({', '.join(names)})"


def random_matrix(format: WeightFormat, draw: Draw, *shape: int) -> Matrix:
    return Matrix(format, format.random(draw, *shape))


@dataclass(frozen=True)
class Dense(WeightFormat):
    dtype: mx.Dtype

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Dense<{KERNEL_TYPES[self.dtype]}>"

    def dequantize(self, planes: Planes) -> mx.array:
        return planes[0].astype(mx.float32)

    def random(self, draw: Draw, *shape: int) -> Planes:
        return (draw.normal(*shape, dtype=self.dtype, std=shape[-1] ** -0.5),)

    def native(self, dtype: mx.Dtype) -> bool:
        return dtype == self.dtype


@dataclass(frozen=True)
class Microscaled(WeightFormat):
    """MLX's mxfp4 and mxfp8: a power-of-two scale for every 32 small floats."""

    bits: int

    @property
    def options(self) -> dict[str, Any]:
        return {"group_size": 32, "bits": self.bits, "mode": f"mxfp{self.bits}"}

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Microscaled<{self.bits}>"

    def dequantize(self, planes: Planes) -> mx.array:
        return mx.dequantize(planes[0], planes[1], **self.options, dtype=mx.float32)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        words = draw.words(*rows, columns * self.bits // 32)
        # FP4 codes have a deviation near 3; FP8 codes near 0.5, with the top exponent bit cleared.
        scale = 127 - (columns.bit_length() - 1) // 2 - (2 if self.bits == 4 else 0)
        codes = words if self.bits == 4 else words & 0xBFBFBFBF
        return codes, draw.integers(scale, scale + 2, *rows, columns // 32, dtype=mx.uint8)

    def native(self, dtype: mx.Dtype) -> bool:
        return True


@dataclass(frozen=True)
class Affine(WeightFormat):
    """MLX's integer format: `code * scale + bias` in groups."""

    bits: int
    group: int
    dtype: mx.Dtype

    @property
    def options(self) -> dict[str, Any]:
        return {"group_size": self.group, "bits": self.bits, "mode": "affine"}

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Affine<{self.bits}, {self.group}, {KERNEL_TYPES[self.dtype]}>"

    def dequantize(self, planes: Planes) -> mx.array:
        codes, scales, biases = planes
        wide = (scales.astype(mx.float32), biases.astype(mx.float32))
        return mx.dequantize(codes, *wide, **self.options)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        top = (1 << self.bits) - 1
        scales = (1 + draw.normal(*rows, columns // self.group, std=0.2)) * 3 / top / columns**0.5
        codes = draw.words(*rows, columns * self.bits // 32)
        return codes, scales.astype(self.dtype), (scales * -top / 2).astype(self.dtype)

    def native(self, dtype: mx.Dtype) -> bool:
        return dtype == self.dtype
