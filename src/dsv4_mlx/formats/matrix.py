"""`WeightFormat`, and the formats that MLX can multiply by: dense, affine, FP4 and FP8.

All that differs between formats is a method here, so ops, layers, the loader and the converter
need no list of them. `kernels/include/weights.h` holds each format's decoder for the kernels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import mlx.core as mx

from .draw import Draw
from .integer_blocks import pair_nibbles

Planes = tuple[mx.array, ...]
"""The arrays that hold a matrix, each `[..., rows, n]`: as many of `PLANES` as its format has."""
PLANES = ("weight", "scales", "biases")
"""MLX's names for those arrays, in modules and in files."""

DTYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "I64": mx.int64,
    "I32": mx.int32,
    "U32": mx.uint32,
    "I8": mx.int8,
    "U8": mx.uint8,
}
"""MLX's dtypes, by their names in safetensors and GGUF."""
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
KERNEL_TYPES = {mx.float32: "float", mx.bfloat16: "dsv4::Brain", mx.float16: "dsv4::Half"}


class WeightFormat(ABC):
    """How a matrix is stored. Formats are frozen dataclasses, since they key compiled kernels."""

    quantized: ClassVar[bool] = True

    @property
    @abstractmethod
    def label(self) -> str:
        """The name that `dsv4 info` and error messages use."""

    @property
    @abstractmethod
    def kernel_type(self) -> str:
        """The struct that decodes this format in the kernels."""

    @abstractmethod
    def dequantize(self, planes: Planes) -> mx.array:
        """The exact values, float32 `[..., rows, columns]`."""

    @abstractmethod
    def random(self, draw: Draw, *shape: int) -> Planes:
        """A random matrix of `shape`, scaled so that unit-variance inputs give similar outputs."""

    @property
    def quantization(self) -> dict[str, Any]:
        """`group_size`, `bits` and `mode` for `mx.quantize`; empty if it cannot make the format."""
        return {}

    @property
    def codebook(self) -> mx.array | None:
        """The lookup table that the kernels' decoder needs, as uint32 words."""
        return None

    def native(self, dtype: mx.Dtype) -> bool:
        """Whether MLX multiplies `dtype` activations by this format without upcasting either."""
        return False

    def matmul(self, x: mx.array, planes: Planes) -> mx.array:
        """`x @ matrix.T` by MLX's own op. Only called where the format is `native`."""
        raise NotImplementedError(f"MLX has no matmul for {self.label}")

    def gather_matmul(self, x: mx.array, planes: Planes, ids: mx.array, ordered: bool) -> mx.array:
        """As `matmul`, where `x[i]` is multiplied by matrix `ids[i]`. `ordered` ids ascend."""
        raise NotImplementedError(f"MLX has no gathered matmul for {self.label}")

    @property
    def as_in_gguf(self) -> bool:
        """Whether `from_gguf` leaves the bytes as they are."""
        return False

    def from_gguf(self, raw: mx.array) -> Planes:
        """Repack a GGUF tensor, uint8 `[..., rows, row bytes]`. For those in `GGUF_FORMATS`."""
        raise NotImplementedError(f"GGUF has no {self.label}")


class Matrix(NamedTuple):
    """A matrix `[rows, columns]`, or a stack of them `[count, rows, columns]`."""

    format: WeightFormat
    planes: Planes

    @property
    def rows(self) -> int:
        return self.planes[0].shape[-2]

    def select(self, index: Any) -> Matrix:
        """Index the stack or the rows, without dequantising."""
        return Matrix(self.format, tuple(plane[index] for plane in self.planes))

    def dequantize(self) -> mx.array:
        return self.format.dequantize(self.planes)

    def bind(self, name: str) -> tuple[dict[str, mx.array], str]:
        """The planes as named kernel inputs, and the Metal expression that bundles them again."""
        inputs = {f"{name}{part}": plane for part, plane in zip("wsb", self.planes, strict=False)}
        names = list(inputs)
        names += names[-1:] * (3 - len(names))
        return inputs, f"dsv4::planes_of({', '.join(names)})"


def random_matrix(format: WeightFormat, draw: Draw, *shape: int) -> Matrix:
    return Matrix(format, format.random(draw, *shape))


@dataclass(frozen=True)
class Dense(WeightFormat):
    dtype: mx.Dtype

    quantized = False

    @property
    def label(self) -> str:
        return TYPE_NAMES[self.dtype]

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Dense<{KERNEL_TYPES[self.dtype]}>"

    def dequantize(self, planes: Planes) -> mx.array:
        return planes[0].astype(mx.float32)

    def random(self, draw: Draw, *shape: int) -> Planes:
        return (draw.normal(*shape, dtype=self.dtype, std=shape[-1] ** -0.5),)

    def native(self, dtype: mx.Dtype) -> bool:
        return dtype == self.dtype

    def matmul(self, x: mx.array, planes: Planes) -> mx.array:
        return x @ planes[0].swapaxes(-1, -2)

    def gather_matmul(self, x: mx.array, planes: Planes, ids: mx.array, ordered: bool) -> mx.array:
        return mx.gather_mm(x, planes[0].swapaxes(1, 2), rhs_indices=ids, sorted_indices=ordered)


class MlxQuantized(WeightFormat):
    """A mode of `mx.quantize`. Each subclass is listed in `MLX_FORMATS`."""

    @classmethod
    @abstractmethod
    def matching(cls, bits: int, group: int, scales: mx.Dtype, biases: bool) -> Self | None:
        """The format of this class that has such codes, groups, scales and biases, if any."""

    def matmul(self, x: mx.array, planes: Planes) -> mx.array:
        return mx.quantized_matmul(x, planes[0], **self._arguments(planes))

    def gather_matmul(self, x: mx.array, planes: Planes, ids: mx.array, ordered: bool) -> mx.array:
        arguments = self._arguments(planes)
        return mx.gather_qmm(x, planes[0], **arguments, rhs_indices=ids, sorted_indices=ordered)

    def _arguments(self, planes: Planes) -> dict[str, Any]:
        return self.quantization | dict(zip(PLANES[1:], planes[1:], strict=False))


@dataclass(frozen=True)
class Microscaled(MlxQuantized):
    """mxfp4 and mxfp8: FP4 or FP8 values, with a power-of-two (E8M0) scale for every 32."""

    bits: int

    @classmethod
    def matching(cls, bits: int, group: int, scales: mx.Dtype, biases: bool) -> Self | None:
        fits = bits in (4, 8) and group == 32 and scales == mx.uint8 and not biases
        return cls(bits) if fits else None

    @property
    def label(self) -> str:
        return f"mxfp{self.bits}"

    @property
    def quantization(self) -> dict[str, Any]:
        return {"group_size": 32, "bits": self.bits, "mode": self.label}

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Microscaled<{self.bits}>"

    def dequantize(self, planes: Planes) -> mx.array:
        return mx.dequantize(planes[0], planes[1], **self.quantization, dtype=mx.float32)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        words = draw.words(*rows, columns * self.bits // 32)
        # Random FP4 values have a standard deviation near 3. For FP8 it is near 0.5, once the top
        # exponent bit is cleared.
        scale = 127 - (columns.bit_length() - 1) // 2 - (2 if self.bits == 4 else 0)
        codes = words if self.bits == 4 else words & 0xBFBFBFBF
        return codes, draw.integers(scale, scale + 2, *rows, columns // 32, dtype=mx.uint8)

    def native(self, dtype: mx.Dtype) -> bool:
        return True

    def from_gguf(self, raw: mx.array) -> Planes:
        # A GGUF MXFP4 block is one scale byte, then 16 bytes of codes.
        blocks = mx.unflatten(raw, -1, (-1, 17))
        return pair_nibbles(blocks[..., 1:], 16).flatten(-2).view(mx.uint32), blocks[..., 0]


@dataclass(frozen=True)
class Nvfp4(MlxQuantized):
    """FP4 values, with an FP8 (E4M3) scale for every 16."""

    scaled: bool = False
    """Whether each matrix also has a global scale. It is repeated for every row, as a float32
    `[..., rows, 1]` in the place of the biases. MLX's modules and matmuls cannot take that."""

    @classmethod
    def matching(cls, bits: int, group: int, scales: mx.Dtype, biases: bool) -> Self | None:
        return cls(biases) if (bits, group, scales) == (4, 16, mx.uint8) else None

    @property
    def label(self) -> str:
        return "nvfp4"

    @property
    def quantization(self) -> dict[str, Any]:
        return {} if self.scaled else {"group_size": 16, "bits": 4, "mode": "nvfp4"}

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Nvfp4<{int(self.scaled)}>"

    def dequantize(self, planes: Planes) -> mx.array:
        values = mx.dequantize(planes[0], planes[1], mode="nvfp4", dtype=mx.float32)
        return values * planes[2] if self.scaled else values

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        codes, size = draw.words(*rows, columns // 8), columns**-0.5 / 3
        scales = 1 + draw.normal(*rows, columns // 16, std=0.1)
        if self.scaled:
            return codes, mx.to_fp8(64 * scales), (1 + draw.normal(*rows, 1, std=0.1)) * size / 64
        return codes, mx.to_fp8(size * scales)

    def native(self, dtype: mx.Dtype) -> bool:
        return not self.scaled

    def from_gguf(self, raw: mx.array) -> Planes:
        # A block is four scales, then 32 bytes of codes. ggml's scales have no sign, and it reads
        # FP8's NaN as zero.
        blocks = mx.unflatten(raw, -1, (-1, 36))
        codes, scales = pair_nibbles(blocks[..., 4:], 8), blocks[..., :4].flatten(-2) & 127
        return codes.flatten(-2).view(mx.uint32), mx.where(scales == 127, 0, scales)


@dataclass(frozen=True)
class Affine(MlxQuantized):
    """MLX's default quantisation: `code * scale + bias`, with a scale and a bias per group."""

    bits: int
    group: int
    dtype: mx.Dtype
    """Of the scales and biases."""

    @classmethod
    def matching(cls, bits: int, group: int, scales: mx.Dtype, biases: bool) -> Self | None:
        fits = biases and group >= 32 and scales in KERNEL_TYPES
        return cls(bits, group, scales) if fits else None

    @property
    def label(self) -> str:
        return f"affine{self.bits}/{self.group}"

    @property
    def quantization(self) -> dict[str, Any]:
        return {"group_size": self.group, "bits": self.bits, "mode": "affine"}

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Affine<{self.bits}, {self.group}, {KERNEL_TYPES[self.dtype]}>"

    def dequantize(self, planes: Planes) -> mx.array:
        codes, scales, biases = planes
        wide = (scales.astype(mx.float32), biases.astype(mx.float32))
        return mx.dequantize(codes, *wide, **self.quantization)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        top = (1 << self.bits) - 1
        scales = (1 + draw.normal(*rows, columns // self.group, std=0.2)) * 3 / top / columns**0.5
        codes = draw.words(*rows, columns * self.bits // 32)
        return codes, scales.astype(self.dtype), (scales * -top / 2).astype(self.dtype)

    def native(self, dtype: mx.Dtype) -> bool:
        return dtype == self.dtype


MLX_FORMATS: tuple[type[MlxQuantized], ...] = (Affine, Microscaled, Nvfp4)


def mlx_format(bits: int, group: int, scales: mx.Dtype, biases: bool) -> WeightFormat | None:
    """The format of a matrix that MLX quantised, in a file or a module. None if unsupported."""
    for kind in MLX_FORMATS:
        if (format := kind.matching(bits, group, scales, biases)) is not None:
            return format
    return None
