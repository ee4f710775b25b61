"""How KV cache rows are quantised and packed. `kernels/include/rows.h` does the same in kernels.

DeepSeek's own forward pass rounds KV rows to FP8 or FP4 and the indexer's keys to FP4, so storing
the codes loses nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from ..config import ROPE_DIMS


@dataclass(frozen=True)
class Minifloat:
    """FP8 or FP4, in blocks of `run` values that share a power-of-two scale."""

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
        codes = self.nearest(runs * _power_of_two(254 - scale))
        return codes.flatten(-2), scale.squeeze(-1).astype(mx.uint8)

    def decode(self, codes: mx.array, scales: mx.array) -> mx.array:
        runs = mx.unflatten(self.value(codes), -1, (scales.shape[-1], self.run))
        return (runs * _power_of_two(scales.astype(mx.int32))[..., None]).flatten(-2)

    def nearest(self, x: mx.array) -> mx.array:
        """The codes of float32 values that lie in range."""
        size = mx.abs(x)
        exponent = mx.maximum((size.view(mx.int32) >> 23) - 127, self.min_exponent)
        steps = mx.round(size * _power_of_two(127 + self.mantissa - exponent)).astype(mx.int32)
        codes = ((exponent - self.min_exponent) << self.mantissa) + steps
        return (codes | ((x < 0).astype(mx.int32) << (self.bits - 1))).astype(mx.uint8)

    def value(self, codes: mx.array) -> mx.array:
        exponent, steps = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa)
        steps = steps + (exponent > 0) * (1 << self.mantissa)
        sizes = np.ldexp(steps, np.maximum(exponent - 1, 0) + self.min_exponent - self.mantissa)
        return mx.array(np.concatenate([sizes, -sizes]).astype(np.float32))[codes]


E4M3 = Minifloat(bits=8, mantissa=3, min_exponent=-6, largest=448.0, run=64, floor=1e-4)
E2M1 = Minifloat(bits=4, mantissa=1, min_exponent=0, largest=6.0, run=32, floor=6 * 2.0**-126)
_SHORT_E4M3 = replace(E4M3, run=32)


def _power_of_two(biased: mx.array) -> mx.array:
    return (biased << 23).view(mx.float32)


def _join_nibbles(codes: mx.array) -> mx.array:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _split_nibbles(pairs: mx.array) -> mx.array:
    return mx.stack([pairs & 15, pairs >> 4], axis=-1).flatten(-2)


def _padded(*parts: mx.array) -> mx.array:
    """The bytes of `parts`, then zeros up to a multiple of 8."""
    spare = -sum(part.shape[-1] for part in parts) % 8
    return mx.concatenate([*parts, mx.zeros((*parts[0].shape[:-1], spare), mx.uint8)], axis=-1)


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
    @abstractmethod
    def kernel_type(self) -> str:
        """The format's name in the kernels, where `T` is the type of the activations."""

    @property
    def tolerance(self) -> float:
        """Of a kernel that makes such rows. A value between two FP4 codes may land on either."""
        return 5e-2 if self.nbytes < self.width else 1e-2

    def basis(self, x: mx.array) -> mx.array:
        """`x` after any transform that precedes quantisation."""
        return x

    @abstractmethod
    def pack(self, x: mx.array) -> mx.array:
        """float32 `[..., width]`, already through `basis` -> stored rows."""

    @abstractmethod
    def unpack(self, rows: mx.array) -> mx.array:
        """Stored rows -> float32 `[..., width]`."""

    def zeros(self, *shape: int) -> mx.array:
        length, dtype = self.stored
        return mx.zeros((*shape, length), dtype)


@dataclass(frozen=True)
class PlainRows(RowFormat):
    """Unquantised rows, for `round_trips=False`."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::PlainRows<T, {self.width}>"

    def pack(self, x: mx.array) -> mx.array:
        return x.astype(self.dtype)

    def unpack(self, rows: mx.array) -> mx.array:
        return rows.astype(mx.float32)


@dataclass(frozen=True)
class Fp8Rows(RowFormat):
    """V4's KV. Bytes: E4M3 codes, the RoPE channels as `dtype`, the scales, padding to 8."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Fp8Rows<T, {self.width}>"

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        body = self.width - ROPE_DIMS
        return body + ROPE_DIMS * self.dtype.size + -(-body // E4M3.run // 8) * 8, mx.uint8

    def pack(self, x: mx.array) -> mx.array:
        codes, scales = E4M3.encode(x[..., :-ROPE_DIMS])
        tail = mx.contiguous(x[..., -ROPE_DIMS:].astype(self.dtype)).view(mx.uint8)
        return _padded(codes, tail, scales)

    def unpack(self, rows: mx.array) -> mx.array:
        body = self.width - ROPE_DIMS
        end = body + ROPE_DIMS * self.dtype.size
        values = E4M3.decode(rows[..., :body], rows[..., end : end + body // E4M3.run])
        tail = mx.contiguous(rows[..., body:end]).view(self.dtype)
        return mx.concatenate([values, tail.astype(mx.float32)], axis=-1)


@dataclass(frozen=True)
class WholeFp8Rows(RowFormat):
    """V4.1's window. Bytes: an E4M3 code for every value, a scale per 32, padding to 8."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::WholeFp8Rows<T, {self.width}>"

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        return self.width + -(-self.width // 256) * 8, mx.uint8

    def pack(self, x: mx.array) -> mx.array:
        return _padded(*_SHORT_E4M3.encode(x))

    def unpack(self, rows: mx.array) -> mx.array:
        width = self.width
        return _SHORT_E4M3.decode(rows[..., :width], rows[..., width : width + width // 32])


@dataclass(frozen=True)
class Fp4Rows(RowFormat):
    """V4.1's compressed rows. Bytes: two E2M1 codes each; then an E4M3 scale per 16 values."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Fp4Rows<T, {self.width}>"

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        return self.width // 2 + self.width // 16, mx.uint8

    def pack(self, x: mx.array) -> mx.array:
        runs, top = mx.unflatten(x, -1, (self.width // 16, 16)), E2M1.largest
        scales = E4M3.nearest(mx.clip(mx.abs(runs).max(axis=-1) / top, 2.0**-9, E4M3.largest))
        codes = E2M1.nearest(mx.clip(runs / E4M3.value(scales)[..., None], -top, top))
        return mx.concatenate([_join_nibbles(codes.flatten(-2)), scales], axis=-1)

    def unpack(self, rows: mx.array) -> mx.array:
        values = E2M1.value(_split_nibbles(rows[..., : self.width // 2]))
        scales = E4M3.value(rows[..., self.width // 2 :])
        return (mx.unflatten(values, -1, (self.width // 16, 16)) * scales[..., None]).flatten(-2)


@dataclass(frozen=True)
class BareFp4Keys(RowFormat):
    """V4.1's keys. Bytes: two E2M1 codes each, the even value in the low nibble; the scales."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Fp4Keys<T, {self.width}, false>"

    @property
    def stored(self) -> tuple[int, mx.Dtype]:
        return self.width // 2 + self.width // E2M1.run, mx.uint8

    def pack(self, x: mx.array) -> mx.array:
        codes, scales = E2M1.encode(x)
        return mx.concatenate([_join_nibbles(codes), scales], axis=-1)

    def unpack(self, rows: mx.array) -> mx.array:
        codes = _split_nibbles(rows[..., : self.width // 2])
        return E2M1.decode(codes, rows[..., self.width // 2 :])


@dataclass(frozen=True)
class Fp4Keys(BareFp4Keys):
    """V4's keys: the same, after a Hadamard transform."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Fp4Keys<T, {self.width}, true>"

    def basis(self, x: mx.array) -> mx.array:
        return hadamard(x)


@dataclass(frozen=True)
class StraightThrough(PlainRows):
    """Fake quantisation for training: the values of `packed`, with a straight-through gradient."""

    packed: RowFormat

    def basis(self, x: mx.array) -> mx.array:
        return self.packed.basis(x)

    def pack(self, x: mx.array) -> mx.array:
        fixed = mx.stop_gradient(x)
        rounded = mx.stop_gradient(self.packed.unpack(self.packed.pack(fixed)))
        return (rounded + (x - fixed)).astype(self.dtype)
