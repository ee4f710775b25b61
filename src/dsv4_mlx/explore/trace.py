"""What `record` keeps: the segments of each value, joined when they are asked for."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..cache.tokens import Tokens
from ..config import Config
from ..errors import Error
from ..runner.gradients import in_transformation
from . import trace_files
from .catalog import KINDS, split, suggestions

if TYPE_CHECKING:
    from .display import Html


class NotRecorded(Error, KeyError):
    # KeyError would put the whole message in quotes.
    __str__ = Exception.__str__


class Segment(NamedTuple):
    """One batch row's part of a value, from one forward pass."""

    row: int
    start: int
    """Where it begins on the joined value's second axis."""
    values: np.ndarray
    differentiable: mx.array | None = None
    """If it was recorded under `mx.grad`: the same values, still attached to their graph."""

    @property
    def place(self) -> tuple[Any, ...]:
        """Its place in the joined value."""
        first, *rest = self.values.shape
        return self.row, slice(self.start, self.start + first), *(slice(n) for n in rest)


class Pass(NamedTuple):
    """One chunk of tokens through every layer."""

    start: int
    """How many tokens of the trace come before it."""
    tokens: np.ndarray
    positions: np.ndarray
    segments: dict[str, list[Segment]]


class Trace(Mapping[str, mx.array]):
    """Recorded values by name, as float32 or int32 arrays that start `[batch, tokens, ...]`.

    Tokens stand in the order in which the model read them, over all the calls in the block.
    """

    def __init__(self, config: Config, names: Sequence[str]) -> None:
        self.config = config
        self._names = list(names)
        self._passes: list[Pass] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._prefixes: dict[tuple[int, int], Tokens] = {}
        """By batch row and index in the trace: the ids that came before that token."""

    @property
    def tokens(self) -> mx.array:
        """`[batch, tokens]`: the ids that were read; -1 for padding."""
        return mx.array(self._per_token("tokens"))

    @property
    def positions(self) -> mx.array:
        """`[batch, tokens]`: each token's position in its sequence; -1 for padding."""
        return mx.array(self._per_token("positions"))

    @property
    def nbytes(self) -> int:
        """The size of all the joined values."""
        return sum(4 * math.prod(shape) for shape in self._shapes.values())

    def show(self, tokenizer: Any) -> Html:
        """The notebook display, with the tokens as text and not as ids."""
        from .display import Html, trace_html

        return Html(trace_html(self, tokenizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as a safetensors file, with one tensor for each name."""
        values = {name: self._joined(name) for name in self}
        tokens, positions = self._per_token("tokens"), self._per_token("positions")
        # Most passes go on from the one before, and their prefix follows from the tokens.
        prefixes, so_far = {}, dict.fromkeys(range(len(tokens)), (0, Tokens().read()))
        for (row, start), held in self._prefixes.items():
            (since, earlier), prefix = so_far[row], held.read()
            between = tokens[row, since:start]
            if not np.array_equal(prefix, np.concatenate([earlier, between[between >= 0]])):
                prefixes[row, start], so_far[row] = prefix, (start, prefix)
        stored = trace_files.Stored(self.config, values, tokens, positions, prefixes)
        trace_files.write(path, stored)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """The trace in a file that `save` wrote. It needs no model."""
        config, values, tokens, positions, prefixes = trace_files.read(path)
        segments = {
            name: [Segment(row, 0, each) for row, each in enumerate(value)]
            for name, value in values.items()
        }
        trace = cls(config, list(values))
        shapes = {name: value.shape for name, value in values.items()}
        trace._append(Pass(0, tokens, positions, segments), shapes)
        trace._prefixes = {at: Tokens(ids) for at, ids in sorted(prefixes.items())}
        return trace

    def __getitem__(self, name: str) -> mx.array:
        joined = mx.array(self._joined(name))
        if in_transformation():
            for segment in self._segments(name):
                if segment.differentiable is not None and segment.values.size:
                    joined[segment.place] = segment.differentiable
        return joined

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Trace({len(self)} names, {self._length} tokens, {self.nbytes:,} bytes)"

    def _repr_html_(self) -> str:
        return self.show(None)._repr_html_()

    @property
    def _length(self) -> int:
        return self._passes[-1].start + self._passes[-1].tokens.shape[1] if self._passes else 0

    def _append(
        self, done: Pass, shapes: dict[str, tuple[int, ...]], prefixes: Sequence[Tokens] = ()
    ) -> None:
        """Add a finished pass. `prefixes` holds what each batch row's cache had read before it."""
        self._prefixes |= {(row, done.start): ids for row, ids in enumerate(prefixes)}
        self._passes.append(done)
        self._shapes = shapes

    def _per_token(self, field: str) -> np.ndarray:
        """The `tokens` or the `positions` of all the passes."""
        batch = max((len(each.tokens) for each in self._passes), default=0)
        joined = np.full((batch, self._length), -1, np.int32)
        for each in self._passes:
            rows, count = each.tokens.shape
            joined[:rows, each.start : each.start + count] = getattr(each, field)
        return joined

    def _segments(self, name: str) -> list[Segment]:
        return [segment for each in self._passes for segment in each.segments[name]]

    def _joined(self, name: str) -> np.ndarray:
        if name not in self:
            raise NotRecorded(
                f"{name!r} was not recorded. Add it to the patterns of `record`, or did you mean "
                f"{suggestions(str(name), self._names, patterns=False)}?"
            )
        if not self._passes:
            raise NotRecorded("This trace is empty. Call the model inside the `with` block.")
        segments = self._segments(name)
        joined = np.full(self._shapes[name], KINDS[split(name)[1]].fill, segments[0].values.dtype)
        for segment in segments:
            joined[segment.place] = segment.values
        return joined

    def _context(self, row: int, token: int) -> list[int]:
        """The ids of a recorded token and of all before it in its sequence, recorded or not."""
        start = max((at for each, at in self._prefixes if each == row and at <= token), default=0)
        since = self._per_token("tokens")[row, start : token + 1]
        prefix = self._prefixes.get((row, start), Tokens())
        return prefix.read().tolist() + since[since >= 0].tolist()
