"""GGUF's block formats, which MLX has no matmul for.

The kernels load 16 bytes at a time, so the file's blocks are repacked, without loss, to stay
aligned:

- Some types first have the bits of each block rearranged, so that a span takes fewer loads.
- Blocks whose size is a multiple of 16 bytes are kept as they are.
- Otherwise each block's float16 scales, and any odd bytes, move to the end of its row.
- If the row's size is still no multiple of 16, the scales go into a second array.

Streamed experts in q2's two types are not repacked, so that a miss is only read.

The arrays are uint32, and as few as possible: every argument of a kernel launch costs host time,
and MLX commits a command buffer once its ops have touched enough elements, whatever their size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import mlx.core as mx

from . import codebook_blocks as books
from . import integer_blocks as ints
from .draw import Draw
from .matrix import Microscaled, Nvfp4, Planes, WeightFormat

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
    """The member of `gguf.GGMLQuantizationType`, and the struct that decodes it in kernels."""
    scales: tuple[int, int] = field(repr=False)
    """The byte range of a block's float16 scales, which is at its start or its end."""
    spread: float = field(repr=False)
    """For `random`: the standard deviation of random blocks whose scale is 1."""
    decode: Decoder = field(repr=False)
    minimum: float = field(default=0, repr=False)
    """For `random`: the `dmin` that gives those blocks a mean of zero, if the format has one."""
    arrange: Callable[[mx.array], mx.array] | None = field(default=None, repr=False)
    """Rearranges the file's blocks, uint8 `[blocks, n]`. The other fields describe its result."""
    extra: int = field(default=0, repr=False)
    """How many bytes after the scales move with them, so that the rest of the block is aligned."""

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
    def _whole(self) -> bool:
        """Whether a block's scales stay in it."""
        return self.nbytes % 16 == 0

    @property
    def as_in_gguf(self) -> bool:
        return self._whole and self.arrange is None

    @property
    def codebook(self) -> mx.array | None:
        return books.codebook(self.name) if self.name.startswith("IQ") else None

    def from_gguf(self, raw: mx.array) -> Planes:
        if self.arrange is not None:
            raw = self.arrange(raw.reshape(-1, self.nbytes)).reshape(raw.shape)
        return (raw.view(mx.uint32),) if self._whole else _planes(*self._body_and_scales(raw))

    @property
    def parts(self) -> tuple[slice, slice]:
        """Where a block has its body, and the bytes that move to the end of the row."""
        start, stop = self.scales[0], self.scales[1] + self.extra
        return slice(start) if start else slice(stop, None), slice(start, stop)

    def _body_and_scales(self, raw: mx.array) -> tuple[mx.array, mx.array]:
        blocks, (body, scales) = mx.unflatten(raw, -1, (-1, self.nbytes)), self.parts
        return blocks[..., body], blocks[..., scales]

    def dequantize(self, planes: Planes) -> mx.array:
        raw, size = planes[0].view(mx.uint8), self.scales[1] - self.scales[0]
        moved = size + self.extra
        if self._whole:
            body, scales = self._body_and_scales(raw)
        else:
            edge = raw.shape[-1] // self.nbytes * (self.nbytes - moved)
            body, scales = (raw, planes[1]) if planes[1:] else (raw[..., :edge], raw[..., edge:])
        body, scales = body.reshape(-1, self.nbytes - moved), scales.reshape(-1, moved)
        if self.extra:
            body = mx.concatenate([scales[:, size:], body], axis=1)
        values = self.decode(body, self._read_scales(scales).astype(mx.float32))
        return values.reshape(*planes[0].shape[:-1], -1)

    def random(self, draw: Draw, *shape: int) -> Planes:
        *rows, columns = shape
        count, size = columns // self.values, self.scales[1] - self.scales[0]
        body = draw.words(*rows, count, (self.nbytes - size - self.extra) // 4).view(mx.uint8)
        scale = (1 + draw.normal(*rows, count, 1, std=0.1)) / self.spread / columns**0.5
        parts = [body, self._random_moved(draw, scale)]
        if self._whole:
            blocks = mx.concatenate(parts if self.scales[0] else parts[::-1], axis=-1)
            return self.from_gguf(blocks.flatten(-2))
        return _planes(*parts)

    def _read_scales(self, moved: mx.array) -> mx.array:
        """The float16 scales among each block's moved bytes."""
        return mx.contiguous(moved[:, : self.scales[1] - self.scales[0]]).view(mx.float16)

    def _random_moved(self, draw: Draw, scale: mx.array) -> mx.array:
        """The moved bytes of blocks that have this scale."""
        scales = mx.concatenate([scale, scale * self.minimum][: 1 + bool(self.minimum)], axis=-1)
        parts = [scales.astype(mx.float16).view(mx.uint8)]
        if self.extra:
            parts.append(draw.integers(0, 256, *scale.shape[:-1], self.extra, dtype=mx.uint8))
        return mx.concatenate(parts, axis=-1)


class _Unmoved(BlockFormat):
    """Blocks that stay as they are in the file, for decoders that take narrower loads."""

    @property
    def kernel_type(self) -> str:
        return f"dsv4::Unmoved{self.name}"

    @property
    def _whole(self) -> bool:
        return True

    def from_gguf(self, raw: mx.array) -> Planes:
        return (raw.view(mx.uint16 if raw.shape[-1] % 4 else mx.uint32),)


class _ScatteredScale(BlockFormat):
    """IQ1_M, whose float16 scale is the top nibbles of four uint16."""

    def _read_scales(self, moved: mx.array) -> mx.array:
        nibbles = mx.contiguous(moved).view(mx.uint16) >> 12 << mx.arange(0, 16, 4, dtype=mx.uint16)
        return nibbles.sum(axis=1, keepdims=True).astype(mx.uint16).view(mx.float16)

    def _random_moved(self, draw: Draw, scale: mx.array) -> mx.array:
        nibbles = scale.astype(mx.float16).view(mx.uint16) >> mx.arange(0, 16, 4, dtype=mx.uint16)
        rest = draw.integers(0, 1 << 12, *nibbles.shape, dtype=mx.uint16)
        return (nibbles << 12 | rest).view(mx.uint8)


def _planes(body: mx.array, scales: mx.array) -> Planes:
    """Put a row's scales after its blocks, or apart. Both are uint8 `[..., rows, blocks, n]`."""
    body, scales = body.flatten(-2), scales.flatten(-2)
    if (body.shape[-1] + scales.shape[-1]) % 16:
        return body.view(mx.uint32), scales
    return (mx.concatenate([body, scales], axis=-1).view(mx.uint32),)


BLOCK_FORMATS = {
    blocks.name: blocks
    for blocks in (
        BlockFormat("Q8_0", (0, 2), 74, ints.q8_0),
        BlockFormat("Q2_K", (80, 84), 14, ints.q2_k, minimum=1.5),
        BlockFormat("Q4_K", (0, 4), 260, ints.q4_k, minimum=7.5),
        BlockFormat("Q5_K", (0, 4), 530, ints.q5_k, minimum=15.5),
        BlockFormat("Q6_K", (208, 210), 1370, ints.q6_k),
        BlockFormat("IQ2_XXS", (0, 2), 54, books.iq2_xxs),
        BlockFormat("IQ2_XS", (0, 2), 56, books.iq2_xs),
        BlockFormat("IQ3_XXS", (0, 2), 145, books.iq3_xxs),
        BlockFormat("Q3_K", (0, 2), 43, ints.q3_k, arrange=ints.arrange_q3_k, extra=12),
        BlockFormat("Q4_0", (0, 2), 4.6, ints.q4_0),
        BlockFormat("Q4_1", (0, 4), 4.6, ints.q4_1, minimum=-7.5),
        BlockFormat("Q5_0", (0, 2), 9.2, ints.q5_0, arrange=ints.arrange_q5, extra=4),
        BlockFormat("Q5_1", (0, 4), 9.2, ints.q5_1, -15.5, arrange=ints.arrange_q5, extra=4),
        BlockFormat("IQ1_S", (0, 2), 7.4, books.iq1_s),
        _ScatteredScale("IQ1_M", (0, 0), 7.4, books.iq1_m, arrange=books.arrange_iq1_m, extra=8),
        BlockFormat("IQ2_S", (0, 2), 57, books.iq2_s, arrange=books.arrange_iq2_s),
        BlockFormat("IQ3_S", (0, 2), 145, books.iq3_s, arrange=books.arrange_iq3_s, extra=4),
        BlockFormat("IQ4_NL", (0, 2), 68, books.iq4_nl, arrange=books.arrange_iq4),
        BlockFormat("IQ4_XS", (0, 2), 1250, books.iq4_xs, arrange=books.arrange_iq4, extra=6),
    )
}
GGUF_FORMATS: dict[str, WeightFormat] = {**BLOCK_FORMATS, "MXFP4": Microscaled(4), "NVFP4": Nvfp4()}
"""The quantised GGUF types that load, by their names in `gguf.GGMLQuantizationType`."""
UNMOVED: dict[WeightFormat, WeightFormat] = {
    BLOCK_FORMATS[name]: _Unmoved(**vars(BLOCK_FORMATS[name])) for name in ("IQ2_XXS", "Q2_K")
}
"""For the formats that the kernels can also decode in the file's own layout, the one that does."""
