"""What every layer needs to know about the chunk of tokens that is passing through."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import mlx.core as mx

from ..backend import Backend
from ..config import ALL_RATIOS, ROPE_DIMS, Rope
from ..ops.cursor import make_cursor, positions
from ..ops.rope import cos_sin_at
from ..ops.shortlist import Candidates

if TYPE_CHECKING:
    from .layer import LayerCache

Built = Callable[[int], None]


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
class Shared:
    """In V4.1, the latest of what layers make for those above them."""

    source: LayerCache | None = None
    """Holds the compressed rows and their keys."""
    indices: mx.array | None = None
    blocks: Candidates | None = None


@dataclass
class Step:
    backend: Backend
    tokens: mx.array
    """`[batch, tokens]`."""
    cursor: mx.array
    extents: Mapping[int, Extent]
    tables: dict[object, mx.array] = field(default_factory=dict)
    """What the methods below have worked out so far."""
    marks: Sequence[Mark] = ()
    """Those that the rings will have forgotten by the end of the chunk."""
    inputs: Mapping[str, mx.array] = field(default_factory=dict)
    """What `Model.inputs` gave."""
    shared: Shared = field(default_factory=Shared)
    ringless: bool = False
    """Whether the windows hold nothing of use, so that attention stops at the chunk's start."""
    built: Built = lambda number: None
    """Told the number of each layer once its cache is up to date."""

    @classmethod
    def at(
        cls, backend: Backend, tokens: mx.array, offsets: Sequence[int], lengths: Sequence[int]
    ) -> Step:
        """The step in which batch row b reads `lengths[b]` real tokens from `offsets[b]` on."""
        return cls(backend, tokens, make_cursor(offsets, lengths), extents_of(offsets, lengths))

    def after(self, count: int) -> Step:
        """The step for layers that make no rows, and that do without its first `count` tokens."""
        source, indices, blocks = self.shared.source, self.shared.indices, self.shared.blocks
        blocks = blocks and blocks._replace(numbers=blocks.numbers[:, count:])
        return replace(
            self,
            tokens=self.tokens[:, count:],
            cursor=self.cursor + mx.array([count, -count]),
            tables={},
            inputs={name: values[:, count:] for name, values in self.inputs.items()},
            shared=Shared(source, None if indices is None else indices[:, count:], blocks),
            ringless=True,
        )

    def cos_sin(self, rope: Rope) -> mx.array:
        """The rotary table at each token."""
        if rope not in self.tables:
            batch, tokens = self.tokens.shape
            self.tables[rope] = cos_sin_at(rope, positions(self.cursor, batch, 0, tokens))
        return self.tables[rope]

    def groups(self, ratio: int) -> mx.array:
        """`[batch, closing]`: the numbers of the groups that this chunk may complete."""
        if ratio not in self.tables:
            first = self.cursor[: self.tokens.shape[0], :1] // ratio
            self.tables[ratio] = first + mx.arange(self.extents[ratio].closing, dtype=mx.int32)
        return self.tables[ratio]

    def batch_rows(self) -> mx.array:
        """`[batch, 1]`: 0, 1, 2 and so on."""
        if "batch" not in self.tables:
            self.tables["batch"] = mx.arange(self.tokens.shape[0])[:, None]
        return self.tables["batch"]

    def group_cos_sin(self, rope: Rope, ratio: int) -> mx.array:
        """The rotary table at the first position of each of those groups."""
        if not self.extents[ratio].closing:
            return mx.zeros((self.tokens.shape[0], 0, ROPE_DIMS))
        if (rope, ratio) not in self.tables:
            self.tables[rope, ratio] = cos_sin_at(rope, self.groups(ratio) * ratio)
        return self.tables[rope, ratio]


def extents_of(offsets: Sequence[int], lengths: Sequence[int]) -> dict[int, Extent]:
    spans = [(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True)]
    return {
        ratio: Extent(
            closing=max(stop // ratio - start // ratio for start, stop in spans),
            visible=max(stop // ratio for _, stop in spans),
        )
        for ratio in ALL_RATIOS
        if ratio
    }
