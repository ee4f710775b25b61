"""The values of GGUF's blocks whose codes are integers: Q4_0 to Q8_0, and the K types.

Each function named for a type is a `blocks.Decoder`. `kernels/include/blocks.h` has their twins.
"""

from __future__ import annotations

import mlx.core as mx

_EACH_BYTE = 0x01010101


def unpack(data: mx.array, run: int, bits: int) -> mx.array:
    """Unpack as ggml orders it: of every `run` bytes, the lowest `bits` of each, then the next."""
    runs = data.reshape(data.shape[0], -1, 1, run)
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]
    return ((runs >> shifts) & ((1 << bits) - 1)).flatten(1)


def scaled(values: mx.array, scales: mx.array, minimums: mx.array | None = None) -> mx.array:
    """`values * scales - minimums`, where each scale covers an equal run of the values."""
    runs = values.reshape(*scales.shape, -1).astype(mx.float32) * scales[..., None]
    return runs if minimums is None else runs - minimums[..., None]


def q8_0(body: mx.array, d: mx.array) -> mx.array:
    return body.astype(mx.int8) * d


def q2_k(body: mx.array, d: mx.array) -> mx.array:
    sub_scales = body[:, :16]
    return scaled(
        unpack(body[:, 16:], 32, 2), d[:, :1] * (sub_scales & 15), d[:, 1:] * (sub_scales >> 4)
    )


def _six_bit_scales(body: mx.array, d: mx.array) -> tuple[mx.array, mx.array]:
    """The eight sub-block scales and minimums that Q4_K and Q5_K pack into twelve bytes."""
    scales, minimums, rest = body[:, :4], body[:, 4:8], body[:, 8:12]
    return (
        d[:, :1] * mx.concatenate([scales & 63, (rest & 15) | (scales >> 6 << 4)], axis=1),
        d[:, 1:] * mx.concatenate([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], axis=1),
    )


def q4_k(body: mx.array, d: mx.array) -> mx.array:
    return scaled(unpack(body[:, 12:], 32, 4), *_six_bit_scales(body, d))


def q5_k(body: mx.array, d: mx.array) -> mx.array:
    codes = unpack(body[:, 44:], 32, 4) | (unpack(body[:, 12:44], 32, 1) << 4)
    return scaled(codes, *_six_bit_scales(body, d))


def q6_k(body: mx.array, d: mx.array) -> mx.array:
    codes = unpack(body[:, :128], 64, 4) | (unpack(body[:, 128:192], 32, 2) << 4)
    return scaled(codes.astype(mx.int8) - 32, d * body[:, 192:].astype(mx.int8))


def q4_0(body: mx.array, d: mx.array) -> mx.array:
    return (unpack(body, 16, 4).astype(mx.int8) - 8) * d


def q4_1(body: mx.array, d: mx.array) -> mx.array:
    return unpack(body, 16, 4) * d[:, :1] + d[:, 1:]


def arrange_q5(blocks: mx.array) -> mx.array:
    """Deal the fifth bits out to the four bytes of their word, so that one mask picks four."""
    bits = mx.contiguous(blocks[:, -20:-16]).view(mx.uint32)
    dealt = mx.zeros_like(bits)
    for n in range(8):
        dealt |= (((bits >> 4 * n) & 15) * 0x00204081 & _EACH_BYTE) << n
    return mx.concatenate([blocks[:, :-20], dealt.view(mx.uint8), blocks[:, -16:]], axis=1)


def _five_bits(body: mx.array) -> mx.array:
    return unpack(body[:, 4:], 16, 4) | (unpack(body[:, :4], 4, 1) << 4)


def q5_0(body: mx.array, d: mx.array) -> mx.array:
    return (_five_bits(body).astype(mx.int8) - 16) * d


def q5_1(body: mx.array, d: mx.array) -> mx.array:
    return _five_bits(body) * d[:, :1] + d[:, 1:]


def _by_span(data: mx.array, bits: int) -> mx.array:
    """In the file, each of 32 bytes holds one value of several spans. Give each span whole words.

    The result unpacks in runs of 4 bytes, where `data` does in runs of 32.
    """
    spans = 8 // bits
    words = mx.contiguous(data).view(mx.uint32).reshape(-1, 1, bits, spans)
    shifts = mx.arange(0, 8, bits, dtype=mx.uint32)[:, None]
    gathered = mx.array(0, mx.uint32)
    for n in range(spans):
        gathered = gathered | ((words[..., n] >> shifts) & _EACH_BYTE * (2**bits - 1)) << bits * n
    return gathered.reshape(len(data), -1).view(mx.uint8)


def arrange_q3_k(blocks: mx.array) -> mx.array:
    """The scale, the sub-blocks' scales, the codes' low two bits, and their third bits."""
    low, high = _by_span(blocks[:, 32:96], 2), _by_span(blocks[:, :32], 1)
    return mx.concatenate([blocks[:, 108:], blocks[:, 96:108], low, high], axis=1)


def q3_k(body: mx.array, d: mx.array) -> mx.array:
    sub_scales = unpack(body[:, :8], 8, 4) | (unpack(body[:, 8:12], 4, 2) << 4)
    codes = unpack(body[:, 12:76], 4, 2) | (unpack(body[:, 76:], 4, 1) << 2)
    return scaled(codes.astype(mx.int8) - 4, d * (sub_scales.astype(mx.int8) - 32))


def pair_nibbles(data: mx.array, run: int) -> mx.array:
    """Of `run` bytes, ggml's byte j holds values j and j + run. Pair neighbours instead."""
    runs = mx.unflatten(data, -1, (-1, run))
    even, odd = runs[..., 0::2], runs[..., 1::2]
    halves = [(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)]
    return mx.concatenate(halves, axis=-1).flatten(-2)
