"""GGUF's block formats, which MLX has no matmul for. `kernels/include/blocks.h` decodes them.

The kernels load 16 bytes at a time, so the file's blocks are repacked, without loss, to stay
aligned:

- Blocks whose size is a multiple of 16 bytes are kept as they are.
- Otherwise each block's float16 scales move to the end of its row.
- If the row's size is still no multiple of 16, the scales go into a second array.

The arrays are uint32, and as few as possible: every argument of a kernel launch costs host time,
and MLX commits a command buffer once its ops have touched enough elements, whatever their size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import mlx.core as mx
import numpy as np

from .draw import Draw
from .matrix import Microscaled, Planes, WeightFormat

Decoder = Callable[[mx.array, mx.array], mx.array]
"""Takes blocks without their scales, uint8 `[blocks, n]`, and the scales, float32
`[blocks, 1 or 2]` (ggml's `d` and `dmin`). Returns the values."""


@cache
def block_size(name: str) -> tuple[int, int]:
    """How many values and how many bytes a block of this GGUF type has."""
    import gguf  # Not at the top: it is slow to import, and only GGUF files need it.

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@dataclass(frozen=True)
class BlockFormat(WeightFormat):
    name: str
    """The member of `gguf.GGMLQuantizationType`, and the struct in `blocks.h`."""
    scales: tuple[int, int] = field(repr=False)
    """The byte range of a block's float16 scales, which is at its start or its end."""
    spread: float = field(repr=False)
    """For `random`: the standard deviation of random blocks whose scale is 1."""
    decode: Decoder = field(repr=False)
    minimum: float = field(default=0, repr=False)
    """For `random`: the `dmin` that gives those blocks a mean of zero, if the format has one."""

    @property
    def label(self) -> str:
        return self.name

    @property
    def values(self) -> int:
        return block_size(self.name)[0]

    @property
    def nbytes(self) -> int:
        return block_size(self.name)[1]

    @property
    def kernel_type(self) -> str:
        return f"dsv4::{self.name}"

    @property
    def _aligned(self) -> bool:
        return self.nbytes % 16 == 0

    @property
    def codebook(self) -> mx.array | None:
        return _codebook(self.name) if self.name.startswith("IQ") else None

    def from_gguf(self, raw: mx.array) -> Planes:
        return (raw.view(mx.uint32),) if self._aligned else _planes(*self._body_and_scales(raw))

    def _body_and_scales(self, raw: mx.array) -> tuple[mx.array, mx.array]:
        blocks, (start, stop) = mx.unflatten(raw, -1, (-1, self.nbytes)), self.scales
        return blocks[..., :start] if start else blocks[..., stop:], blocks[..., start:stop]

    def dequantize(self, planes: Planes) -> mx.array:
        raw, size = planes[0].view(mx.uint8), self.scales[1] - self.scales[0]
        if self._aligned:
            body, scales = self._body_and_scales(raw)
        else:
            edge = raw.shape[-1] // self.nbytes * (self.nbytes - size)
            body, scales = (raw, planes[1]) if planes[1:] else (raw[..., :edge], raw[..., edge:])
        scales = mx.contiguous(scales).reshape(-1, size).view(mx.float16).astype(mx.float32)
        values = self.decode(body.reshape(-1, self.nbytes - size), scales)
        return values.reshape(*planes[0].shape[:-1], -1)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        count, size = columns // self.values, self.scales[1] - self.scales[0]
        body = draw.words(*rows, count, (self.nbytes - size) // 4).view(mx.uint8)
        scale = (1 + draw.normal(*rows, count, 1, std=0.1)) / self.spread / columns**0.5
        scales = mx.concatenate([scale, scale * self.minimum][: size // 2], axis=-1)
        parts = [body, scales.astype(mx.float16).view(mx.uint8)]
        if self._aligned:
            return self.from_gguf(mx.concatenate(parts[::-1], axis=-1).flatten(-2))
        return _planes(*parts)


def _planes(body: mx.array, scales: mx.array) -> Planes:
    """Put a row's scales after its blocks, or apart. Both are uint8 `[..., rows, blocks, n]`."""
    body, scales = body.flatten(-2), scales.flatten(-2)
    if (body.shape[-1] + scales.shape[-1]) % 16:
        return body.view(mx.uint32), scales
    return (mx.concatenate([body, scales], axis=-1).view(mx.uint32),)


def _unpack(data: mx.array, run: int, bits: int) -> mx.array:
    """Unpack as ggml orders it: of every `run` bytes, the lowest `bits` of each, then the next."""
    runs = data.reshape(data.shape[0], -1, 1, run)
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    return ((runs >> shifts) & ((1 << bits) - 1)).flatten(1)


def _scaled(values: mx.array, scales: mx.array, minimums: mx.array | None = None) -> mx.array:
    """`values * scales - minimums`, where each scale covers an equal run of the values."""
    runs = values.reshape(*scales.shape, -1).astype(mx.float32) * scales[..., None]
    return runs if minimums is None else runs - minimums[..., None]


def _q8_0(body: mx.array, d: mx.array) -> mx.array:
    return body.astype(mx.int8) * d


def _q2_k(body: mx.array, d: mx.array) -> mx.array:
    sub_scales = body[:, :16]
    return _scaled(
        _unpack(body[:, 16:], 32, 2), d[:, :1] * (sub_scales & 15), d[:, 1:] * (sub_scales >> 4)
    )


def _six_bit_scales(body: mx.array, d: mx.array) -> tuple[mx.array, mx.array]:
    """The eight sub-block scales and minimums that Q4_K and Q5_K pack into twelve bytes."""
    scales, minimums, rest = body[:, :4], body[:, 4:8], body[:, 8:12]
    return (
        d[:, :1] * mx.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=1),
        d[:, 1:] * mx.concatenate([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], axis=1),
    )


def _q4_k(body: mx.array, d: mx.array) -> mx.array:
    return _scaled(_unpack(body[:, 12:], 32, 4), *_six_bit_scales(body, d))


def _q5_k(body: mx.array, d: mx.array) -> mx.array:
    codes = _unpack(body[:, 44:], 32, 4) | (_unpack(body[:, 12:44], 32, 1) << 4)
    return _scaled(codes, *_six_bit_scales(body, d))


def _q6_k(body: mx.array, d: mx.array) -> mx.array:
    codes = _unpack(body[:, :128], 64, 4) | (_unpack(body[:, 128:192], 32, 2) << 4)
    return _scaled(codes.astype(mx.int8) - 32, d * body[:, 192:].astype(mx.int8))


@cache
def _grid(name: str) -> np.ndarray:
    """uint8 `[entries, 8 or 4]`: the magnitudes that a code stands for."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid).reshape(kind.grid_shape).astype(np.uint8)


@cache
def _codebook(name: str) -> mx.array:
    # The `|` makes the GPU write the array. On CUDA it then stays in device memory, whereas an
    # array from the host is in managed memory and may migrate.
    grid = mx.array(_grid(name).reshape(-1).view(np.uint32))
    words = grid | grid
    mx.eval(words)
    return words


def _signed(name: str, codes: mx.array, signs: mx.array) -> mx.array:
    """Signed grid entries. Seven bits give eight signs: the eighth is their parity."""
    bits = (np.arange(128)[:, None] >> np.arange(8)) & 1
    bits[:, 7] = bits.sum(axis=1) % 2
    factors = mx.array((1 - 2 * bits).astype(np.int8))[signs].flatten(1)
    return mx.array(_grid(name).astype(np.int8))[codes].flatten(1) * factors


def _signs_and_scales(words: mx.array) -> tuple[mx.array, mx.array]:
    return (words[..., None] >> mx.arange(0, 28, 7, dtype=mx.uint32)) & 127, (words >> 28) + 0.5


def _iq2_xxs(body: mx.array, d: mx.array) -> mx.array:
    signs, sub_scales = _signs_and_scales(mx.contiguous(body).view(mx.uint32)[:, 1::2])
    return _scaled(_signed("IQ2_XXS", body.reshape(-1, 8, 8)[..., :4], signs), d * sub_scales / 4)


def _iq2_xs(body: mx.array, d: mx.array) -> mx.array:
    codes = mx.contiguous(body[:, :64]).view(mx.uint16)
    sub_scales = _unpack(body[:, 64:], 1, 4) + 0.5
    return _scaled(_signed("IQ2_XS", codes & 511, codes >> 9), d * sub_scales / 4)


def _iq3_xxs(body: mx.array, d: mx.array) -> mx.array:
    signs, sub_scales = _signs_and_scales(mx.contiguous(body[:, 64:]).view(mx.uint32))
    return _scaled(_signed("IQ3_XXS", body[:, :64], signs), d * sub_scales / 2)


BLOCK_FORMATS = {
    blocks.name: blocks
    for blocks in (
        BlockFormat("Q8_0", (0, 2), 74, _q8_0),
        BlockFormat("Q2_K", (80, 84), 14, _q2_k, minimum=1.5),
        BlockFormat("Q4_K", (0, 4), 260, _q4_k, minimum=7.5),
        BlockFormat("Q5_K", (0, 4), 530, _q5_k, minimum=15.5),
        BlockFormat("Q6_K", (208, 210), 1370, _q6_k),
        BlockFormat("IQ2_XXS", (0, 2), 54, _iq2_xxs),
        BlockFormat("IQ2_XS", (0, 2), 56, _iq2_xs),
        BlockFormat("IQ3_XXS", (0, 2), 145, _iq3_xxs),
    )
}
GGUF_FORMATS: dict[str, WeightFormat] = {**BLOCK_FORMATS, "MXFP4": Microscaled(4)}
"""The quantised GGUF types that load, by their names in `gguf.GGMLQuantizationType`."""
