"""How cache rows are rounded and packed. `kernels/include/rows.h` is the twin of this file.

The model rounds its rows to FP8 and its index keys to FP4, so storing the codes loses nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..config import ROPE_DIMS


@dataclass(frozen=True)
class Minifloat:
    """A float of a few bits, in runs that share a power-of-two scale."""

    bits: int
    mantissa: int
    min_exponent: int
    largest: float
    run: int
    floor: float
    """Runs whose largest magnitude is below this are scaled as if it were this."""

    def encode(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """float32 values -> uint8 codes (nearest, ties to even) and one scale byte per run.

        Exponents are read from the bits, since a logarithm is off by one near powers of two.
        """
        runs = mx.unflatten(x, -1, (-1, self.run))
        peak = mx.maximum(mx.abs(runs).max(axis=-1, keepdims=True), self.floor).view(mx.int32)
        largest = int(np.float32(self.largest).view(np.int32))
        scale = ((peak - largest + 0x7FFFFF) >> 23) + 127
        scaled = mx.abs(runs) * _power_of_two(254 - scale)
        exponent = mx.maximum((scaled.view(mx.int32) >> 23) - 127, self.min_exponent)
        steps = mx.round(scaled * _power_of_two(127 + self.mantissa - exponent)).astype(mx.int32)
        codes = ((exponent - self.min_exponent) << self.mantissa) + steps
        codes = codes | ((runs < 0).astype(mx.int32) << (self.bits - 1))
        return codes.flatten(-2).astype(mx.uint8), scale.squeeze(-1).astype(mx.uint8)

    def decode(self, codes: mx.array, scales: mx.array) -> mx.array:
        exponent, steps = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa)
        steps = steps + (exponent > 0) * (1 << self.mantissa)
        sizes = np.ldexp(steps, np.maximum(exponent - 1, 0) + self.min_exponent - self.mantissa)
        values = mx.array(np.concatenate([sizes, -sizes]).astype(np.float32))[codes]
        runs = mx.unflatten(values, -1, (scales.shape[-1], self.run))
        return (runs * _power_of_two(scales.astype(mx.int32))[..., None]).flatten(-2)


E4M3 = Minifloat(bits=8, mantissa=3, min_exponent=-6, largest=448.0, run=64, floor=1e-4)
E2M1 = Minifloat(bits=4, mantissa=1, min_exponent=0, largest=6.0, run=32, floor=6 * 2.0**-126)


def _power_of_two(biased: mx.array) -> mx.array:
    return (biased << 23).view(mx.float32)


def hadamard(x: mx.array) -> mx.array:
    """The orthonormal Sylvester transform, which spreads outliers before FP4 rounding."""
    return mx.hadamard_transform(mx.contiguous(x))


@dataclass(frozen=True)
class RowFormat(ABC):
    """How rows of `width` values are stored in a model whose activations are `dtype`."""

    width: int
    dtype: mx.Dtype

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        """The length and type of a stored row."""
        return self.width, self.dtype

    @property
    def nbytes(self) -> int:
        length, dtype = self.stored
        return length * dtype.size

    @property
    def kernel_type(self) -> str:
        return f"dsv4::{type(self).__name__}<T, {self.width}>"

    def basis(self, x: mx.array) -> mx.array:
        """`x` in the basis in which rows are stored."""
        return x

    @abstractmethod
    def pack(self, x: mx.array) -> mx.array:
        """float32 `[..., width]`, already in that basis -> stored rows."""

    @abstractmethod
    def unpack(self, rows: mx.array) -> mx.array:
        """Stored rows -> float32 `[..., width]`."""

    def zeros(self, *shape: int) -> mx.array:
        length, dtype = self.stored
        return mx.zeros((*shape, length), dtype)


@dataclass(frozen=True)
class PlainRows(RowFormat):
    """No round trip: the values themselves."""

    def pack(self, x: mx.array) -> mx.array:
        return x.astype(self.dtype)

    def unpack(self, rows: mx.array) -> mx.array:
        return rows.astype(mx.float32)


@dataclass(frozen=True)
class Fp8Rows(RowFormat):
    """Bytes: an E4M3 code per value, but the rotary tail as `dtype`; the scales; padding to 8."""

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        body = self.width - ROPE_DIMS
        return body + ROPE_DIMS * self.dtype.size + -(-body // E4M3.run // 8) * 8, mx.uint8

    def pack(self, x: mx.array) -> mx.array:
        codes, scales = E4M3.encode(x[..., :-ROPE_DIMS])
        tail = mx.contiguous(x[..., -ROPE_DIMS:].astype(self.dtype)).view(mx.uint8)
        padding = mx.zeros((*x.shape[:-1], -scales.shape[-1] % 8), mx.uint8)
        return mx.concatenate([codes, tail, scales, padding], axis=-1)

    def unpack(self, rows: mx.array) -> mx.array:
        body = self.width - ROPE_DIMS
        end = body + ROPE_DIMS * self.dtype.size
        values = E4M3.decode(rows[..., :body], rows[..., end : end + body // E4M3.run])
        tail = mx.contiguous(rows[..., body:end]).view(self.dtype)
        return mx.concatenate([values, tail.astype(mx.float32)], axis=-1)


@dataclass(frozen=True)
class Fp4Keys(RowFormat):
    """Bytes: two E2M1 codes each, the even value in the low nibble; then the scales."""

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        return self.width // 2 + self.width // E2M1.run, mx.uint8

    def basis(self, x: mx.array) -> mx.array:
        return hadamard(x)

    def pack(self, x: mx.array) -> mx.array:
        codes, scales = E2M1.encode(x)
        return mx.concatenate([codes[..., 0::2] | (codes[..., 1::2] << 4), scales], axis=-1)

    def unpack(self, rows: mx.array) -> mx.array:
        pairs = rows[..., : self.width // 2]
        codes = mx.stack([pairs & 15, pairs >> 4], axis=-1).flatten(-2)
        return E2M1.decode(codes, rows[..., self.width // 2 :])


@dataclass(frozen=True)
class StraightThrough(PlainRows):
    """The values that `packed` would give back, with the gradient of no rounding at all."""

    packed: RowFormat

    def basis(self, x: mx.array) -> mx.array:
        return self.packed.basis(x)

    def pack(self, x: mx.array) -> mx.array:
        fixed = mx.stop_gradient(x)
        rounded = mx.stop_gradient(self.packed.unpack(self.packed.pack(fixed)))
        return (rounded + (x - fixed)).astype(self.dtype)
