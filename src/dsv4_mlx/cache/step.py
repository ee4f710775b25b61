"""What every layer needs to know about the chunk of tokens that is passing through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from ..backend import Backend
from ..config import RATIOS, ROPE_DIMS, Rope
from ..ops.cursor import make_cursor, positions
from ..ops.rope import turns_at


class Extent(NamedTuple):
    """Bounds over the batch for one ratio. The host knows them, so they can size arrays."""

    closing: int
    """The most groups that any batch row completes in this chunk."""
    visible: int
    """No token sees more compressed rows than this."""


class Mark(NamedTuple):
    """A place in the chunk at which a snapshot is due."""

    row: int
    position: int
    tokens: int
    """How many of the chunk's tokens come before it."""


@dataclass
class Step:
    backend: Backend
    tokens: mx.array
    """`[batch, tokens]`."""
    cursor: mx.array
    extents: Mapping[int, Extent]
    _shared: dict[object, mx.array] = field(default_factory=dict)
    marks: Sequence[Mark] = ()
    """Those that the rings will have forgotten by the end of the chunk."""

    @classmethod
    def at(
        cls, backend: Backend, tokens: mx.array, offsets: Sequence[int], lengths: Sequence[int]
    ) -> Step:
        """The step in which batch row b reads `lengths[b]` real tokens from `offsets[b]` on."""
        return cls(backend, tokens, make_cursor(offsets, lengths), extents_of(offsets, lengths))

    def turns(self, rope: Rope) -> mx.array:
        """The rotary table at each token."""
        if rope not in self._shared:
            batch, tokens = self.tokens.shape
            self._shared[rope] = turns_at(rope, positions(self.cursor, batch, 0, tokens))
        return self._shared[rope]

    def groups(self, ratio: int) -> mx.array:
        """`[batch, closing]`: the numbers of the groups that this chunk may complete."""
        if ratio not in self._shared:
            first = self.cursor[: self.tokens.shape[0], :1] // ratio
            self._shared[ratio] = first + mx.arange(self.extents[ratio].closing, dtype=mx.int32)
        return self._shared[ratio]

    def group_turns(self, rope: Rope, ratio: int) -> mx.array:
        """The rotary table at the first position of each of those groups."""
        if not self.extents[ratio].closing:
            return mx.zeros((self.tokens.shape[0], 0, ROPE_DIMS))
        if (rope, ratio) not in self._shared:
            self._shared[rope, ratio] = turns_at(rope, self.groups(ratio) * ratio)
        return self._shared[rope, ratio]


def extents_of(offsets: Sequence[int], lengths: Sequence[int]) -> dict[int, Extent]:
    spans = [(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True)]
    return {
        ratio: Extent(
            closing=max(stop // ratio - start // ratio for start, stop in spans),
            visible=max(stop // ratio for _, stop in spans),
        )
        for ratio in RATIOS
        if ratio
    }
