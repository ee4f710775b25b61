"""Images in a sequence. All of a span's tokens have one id, so the cache keeps the pixels too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from ..errors import Error


@dataclass(frozen=True, eq=False)
class Image:
    start: int
    """The position of the first token of its span."""
    span: int
    pixels: np.ndarray
    """uint8 `[height, width, 3]`, in whole patches."""

    def __post_init__(self) -> None:
        shape, dtype = np.shape(self.pixels), getattr(self.pixels, "dtype", None)
        if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or not all(shape):
            raise Error(f"Pixels must be uint8 [height, width, 3], not {dtype} {list(shape)}.")
        if self.start < 0 or self.span < 1:
            raise Error(f"An image cannot take {self.span} tokens from position {self.start}.")

    @property
    def end(self) -> int:
        return self.start + self.span

    @cached_property
    def digest(self) -> str:
        """Of the pixels."""
        return xxhash.xxh3_128_hexdigest(repr(self.pixels.shape).encode() + self.pixels.tobytes())


def keyed(tokens: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """Ids for comparing prefixes: each span holds its image's digest, as negative numbers."""
    keys = tokens.copy() if images else tokens
    for image in images:
        words = np.frombuffer(bytes.fromhex(image.digest), "<i4") | np.int32(-(2**31))
        span = keys[image.start : image.end]
        span[:] = np.resize(words, len(span))
    return keys
