"""Images in a sequence. All of a span's tokens have one id, so the cache keeps the pixels too."""

from __future__ import annotations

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
