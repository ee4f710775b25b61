"""The values of GGUF's IQ blocks, whose codes are looked up in a codebook.

Each function named for a type is a `blocks.Decoder`. `kernels/include/codebooks.h` has their twins.
"""

from __future__ import annotations

from functools import cache

import mlx.core as mx
import numpy as np

from .integer_blocks import pair_nibbles, scaled, unpack


@cache
def grid(name: str) -> np.ndarray:
    """int8 `[entries, 8, 4 or 1]`: the values, or their magnitudes, that a code stands for."""
    from gguf import quants

    if name.startswith("IQ4"):
        return np.array(quants.IQ4_NL.kvalues, np.int8)[:, None]
    kind = getattr(quants, name)
    kind.init_grid()
    return np.asarray(kind.grid).reshape(kind.grid_shape).astype(np.int8)


@cache
def codebook(name: str) -> mx.array:
    """The grid as the kernels read it, in at most 8 KB."""
    table = grid(name)
    if name.startswith("IQ1"):
        # Each value plus one, in a nibble: the first four in the low ones.
        table = (table[:, :4] + 1) | (table[:, 4:] + 1) << 4
    elif name.startswith("IQ4"):
        # A pair of float16 for every byte of two codes, and then each level plus 128 as a byte.
        levels, byte = table[:, 0], np.arange(256)
        pairs = np.stack([levels[byte & 15], levels[byte >> 4]], axis=1).astype(np.float16)
        table = np.concatenate([pairs.reshape(-1).view(np.uint8), levels.view(np.uint8) ^ 128])
    elif name in ("IQ2_XXS", "IQ2_XS", "IQ3_XXS"):
        # Then the signs for each seven bits, as `signed_codes` in the kernels takes them.
        tops = np.roll(_even_signs().reshape(-1, 4), 1, axis=1).astype(np.uint8) << 7
        table = np.concatenate([table.reshape(-1).view(np.uint8), tops.reshape(-1)])
    # The `|` makes the GPU write the array. On CUDA it then stays in device memory, whereas an
    # array from the host is in managed memory and may migrate.
    host = mx.array(table.reshape(-1).view(np.uint32))
    words = host | host
    mx.eval(words)
    return words


def _entries(name: str, codes: mx.array) -> mx.array:
    return mx.array(grid(name))[codes].flatten(1)


def _widened(low: mx.array, high: mx.array) -> mx.array:
    """Codes of over 8 bits, from their low bytes and the rest."""
    return low.flatten(1) | (high.flatten(1).astype(mx.uint16) << 8)


def _even_signs() -> np.ndarray:
    """`[128, 8]`, with 1 for minus. Seven bits give eight signs: the eighth is their parity."""
    bits = (np.arange(128)[:, None] >> np.arange(8)) & 1
    bits[:, 7] = bits.sum(axis=1) % 2
    return bits


def _signed(name: str, codes: mx.array, signs: mx.array) -> mx.array:
    factors = mx.array((1 - 2 * _even_signs()).astype(np.int8))[signs].flatten(1)
    return _entries(name, codes) * factors


def _signs_and_scales(words: mx.array) -> tuple[mx.array, mx.array]:
    return (words[..., None] >> mx.arange(0, 28, 7, dtype=mx.uint32)) & 127, (words >> 28) + 0.5


def iq2_xxs(body: mx.array, d: mx.array) -> mx.array:
    signs, sub_scales = _signs_and_scales(mx.contiguous(body).view(mx.uint32)[:, 1::2])
    return scaled(_signed("IQ2_XXS", body.reshape(-1, 8, 8)[..., :4], signs), d * sub_scales / 4)


def iq2_xs(body: mx.array, d: mx.array) -> mx.array:
    codes = mx.contiguous(body[:, :64]).view(mx.uint16)
    sub_scales = unpack(body[:, 64:], 1, 4) + 0.5
    return scaled(_signed("IQ2_XS", codes & 511, codes >> 9), d * sub_scales / 4)


def iq3_xxs(body: mx.array, d: mx.array) -> mx.array:
    signs, sub_scales = _signs_and_scales(mx.contiguous(body[:, 64:]).view(mx.uint32))
    return scaled(_signed("IQ3_XXS", body[:, :64], signs), d * sub_scales / 2)


def _negated(values: mx.array, signs: mx.array) -> mx.array:
    return mx.where(unpack(signs, 1, 1), -values, values)


def arrange_iq2_s(blocks: mx.array) -> mx.array:
    """Put each span's codes beside its signs, and its codes' high bits beside its scales."""
    codes = blocks[:, 2:66].reshape(-1, 2, 8, 4).swapaxes(1, 2).flatten(1)
    rest = blocks[:, 66:].reshape(-1, 2, 8).swapaxes(1, 2).flatten(1)
    return mx.concatenate([blocks[:, :2], codes, rest], axis=1)


def iq2_s(body: mx.array, d: mx.array) -> mx.array:
    spans = body[:, :64].reshape(-1, 8, 2, 4)
    codes = _widened(spans[:, :, 0], unpack(body[:, 64::2], 1, 2))
    values = _negated(_entries("IQ2_S", codes), spans[:, :, 1])
    return scaled(values, d * (unpack(body[:, 65::2], 1, 4) + 0.5) / 4)


def arrange_iq3_s(blocks: mx.array) -> mx.array:
    """Move the sub-blocks' scales to the front, beside the block's."""
    return mx.concatenate([blocks[:, :2], blocks[:, 106:], blocks[:, 2:106]], axis=1)


def iq3_s(body: mx.array, d: mx.array) -> mx.array:
    codes = _widened(body[:, 4:68], unpack(body[:, 68:76], 1, 1))
    values = _negated(_entries("IQ3_S", codes), body[:, 76:])
    return scaled(values, d * (2 * unpack(body[:, :4], 1, 4) + 1))


def _triples(words: mx.array) -> mx.array:
    """The four numbers of three bits at the bottom of each uint16."""
    return ((words[..., None] >> mx.arange(0, 12, 3, dtype=mx.uint16)) & 7).flatten(1)


def _shifted(name: str, codes: mx.array, down: mx.array) -> mx.array:
    """IQ1's values: -1, 0 or 1, with each run moved up or `down` by an eighth."""
    return _entries(name, codes).reshape(*down.shape, -1) + mx.where(down, -0.125, 0.125)[..., None]


def iq1_s(body: mx.array, d: mx.array) -> mx.array:
    rest = mx.contiguous(body[:, 32:]).view(mx.uint16)
    values = _shifted("IQ1_S", _widened(body[:, :32], _triples(rest)), rest >> 15)
    return scaled(values, d * (2 * ((rest >> 12) & 7) + 1))


def arrange_iq1_m(blocks: mx.array) -> mx.array:
    """Move the scales to the front."""
    return mx.concatenate([blocks[:, 48:], blocks[:, :48]], axis=1)


def iq1_m(body: mx.array, d: mx.array) -> mx.array:
    sub_scales, rest = (
        _triples(mx.contiguous(body[:, :8]).view(mx.uint16)),
        unpack(body[:, 40:], 1, 4),
    )
    values = _shifted("IQ1_M", _widened(body[:, 8:40], rest & 7), rest >> 3)
    return scaled(values, d * (2 * sub_scales + 1))


def arrange_iq4(blocks: mx.array) -> mx.array:
    """Give each chunk of eight values one word."""
    head = blocks.shape[1] % 16
    return mx.concatenate([blocks[:, :head], pair_nibbles(blocks[:, head:], 16)], axis=1)


def iq4_nl(body: mx.array, d: mx.array) -> mx.array:
    return _entries("IQ4_NL", unpack(body, 1, 4)) * d


def iq4_xs(body: mx.array, d: mx.array) -> mx.array:
    sub_scales = unpack(body[:, 2:6], 1, 4) | (unpack(body[:, :2], 1, 2) << 4)
    values = _entries("IQ4_XS", unpack(body[:, 6:], 1, 4))
    return scaled(values, d * (sub_scales.astype(mx.int8) - 32))
