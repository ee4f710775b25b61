"""What every layer needs to know about the chunk of tokens that is passing through."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend import Backend
from ..config import ALL_RATIOS, ROPE_DIMS, Rope
from ..hooks import Hooks
from ..ops.cursor import make_cursor, positions
from ..ops.rope import cos_sin_at

OnLayer = Callable[[int], None]


class Extent(NamedTuple):
    """Bounds over the batch for one compression ratio. The host knows them, so they size arrays."""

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
    """Each batch row's offset and length, on the GPU. See `ops.cursor`."""
    extents: Mapping[int, Extent]
    """By compression ratio."""
    hooks: Hooks = field(default_factory=Hooks)
    hidden_layers: tuple[int, ...] = ()
    """The layers whose hidden states the caller wants as well as the last one's."""
    inputs: Mapping[str, mx.array] = field(default_factory=dict)
    """What `Model.host_inputs` gave."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Arrays that a model's layers leave for the layers above. Only that model reads them."""
    tables: dict[object, mx.array] = field(default_factory=dict)
    """RoPE tables and group numbers, computed once for all the layers."""
    marks: Sequence[Mark] = ()
    """The snapshots that must be cut on the way, as the rings will have lost them by the end."""
    ringless: bool = False
    """Whether the sliding windows are out of date, so that attention stops at the chunk's start."""
    differentiable: bool = False
    """Whether it runs on the reference ops with unpacked rows, so that its gradients are true."""
    on_layer: OnLayer = lambda index: None
    """Called with each layer's index once its cache is updated, to start the GPU on it."""
    layer: int = 0
    """The number of the layer that is running, which names its hook points."""

    @classmethod
    def at(
        cls,
        backend: Backend,
        tokens: mx.array,
        offsets: Sequence[int],
        lengths: Sequence[int],
        **options: Any,
    ) -> Step:
        """The step in which batch row b reads `lengths[b]` real tokens from `offsets[b]` on."""
        cursor, extents = make_cursor(offsets, lengths), extents_of(offsets, lengths)
        return cls(backend, tokens, cursor, extents, **options)

    def hook(self, kind: str, value: mx.array) -> mx.array:
        """A hook point: `value`, or what a hook has made of it."""
        return self.hooks.apply(self, kind, value)

    def hook_heads(self, kind: str, value: mx.array, heads: int) -> mx.array:
        """The same for `[batch, tokens, heads * width]`, which hooks see with an axis of heads."""
        if not self.hooked(kind):
            return value
        return self.hook(kind, mx.unflatten(value, 2, (heads, -1))).flatten(2)

    def hooked(self, *kinds: str) -> bool:
        """Whether any hook wants one of these, which may otherwise stay inside a fused kernel."""
        return any(self.hooks.wants(self.layer, kind) for kind in kinds)

    def edited(self, *kinds: str) -> bool:
        """Whether a hook may change one of these. If it only looks, the fused result stands."""
        return any(self.hooks.edits(self.layer, kind) for kind in kinds)

    def fuses(self, wanted: bool) -> bool:
        """Whether a fusion that the tuning table wants applies. They are for a single token."""
        return wanted and self.backend.target is not None and self.tokens.size == 1

    def show(self, kind: str, compute: Callable[[], mx.array]) -> None:
        """A hook point for a value that the pass does not go on from. It is computed if wanted."""
        if self.hooked(kind):
            self.hook(kind, compute())

    def positions(self) -> mx.array:
        """`[batch, tokens]`: each token's position in its sequence; -1 for padding."""
        batch, tokens = self.tokens.shape
        real = mx.arange(tokens) < self.cursor[:batch, 1:]
        return mx.where(real, positions(self.cursor, batch, 0, tokens), -1)

    def group_positions(self, ratio: int) -> mx.array:
        """`[batch, closing]`: the position that completes each group; -1 if none here does."""
        last = (self.groups(ratio) + 1) * ratio - 1
        stop = self.cursor[: self.tokens.shape[0]].sum(axis=1, keepdims=True)
        return mx.where(last < stop, last, -1)

    def cos_sin(self, rope: Rope) -> mx.array:
        """RoPE's cosines and sines at each token."""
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
        """RoPE's cosines and sines at the first position of each of those groups."""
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
