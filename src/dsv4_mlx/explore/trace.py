"""What `record` keeps: the pieces of each value, joined when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..cache.tokens import Tokens
from ..config import Config
from ..errors import Error
from .catalog import KINDS, split, suggestions

if TYPE_CHECKING:
    from .display import Html


class NotRecorded(Error, KeyError):
    # KeyError would put the whole message in quotes.
    __str__ = Exception.__str__


class Segment(NamedTuple):
    row: int
    start: int
    """Where it begins on the joined value's second axis."""
    values: np.ndarray


class Pass(NamedTuple):
    """One chunk of tokens through every layer."""

    start: int
    """How many tokens of the trace come before it."""
    tokens: np.ndarray
    positions: np.ndarray
    earlier: Sequence[Tokens]
    """For each batch row, the ids that its cache had read."""
    pieces: dict[str, list[Segment]]


class Trace(Mapping[str, mx.array]):
    """Recorded values by name, as float32 or int32 arrays that start `[batch, tokens, ...]`.

    Tokens stand in the order in which the model read them, over all the calls in the block.
    """

    def __init__(self, config: Config, names: Sequence[str]) -> None:
        self.config = config
        self._names = list(names)
        self._passes: list[Pass] = []
        self._shapes: dict[str, tuple[int, ...]] = {}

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

    def __getitem__(self, name: str) -> mx.array:
        return mx.array(self._joined(name))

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

    def _per_token(self, field: str) -> np.ndarray:
        batch = max((len(each.tokens) for each in self._passes), default=0)
        joined = np.full((batch, self._length), -1, np.int32)
        for each in self._passes:
            rows, count = each.tokens.shape
            joined[:rows, each.start : each.start + count] = getattr(each, field)
        return joined

    def _joined(self, name: str) -> np.ndarray:
        if name not in self:
            raise NotRecorded(
                f"{name!r} was not recorded. Add it to the patterns of `record`, or did you mean "
                f"{suggestions(str(name), self._names, patterns=False)}?"
            )
        if not self._passes:
            raise NotRecorded("This trace is empty. Call the model inside the `with` block.")
        pieces = [piece for each in self._passes for piece in each.pieces[name]]
        joined = np.full(self._shapes[name], KINDS[split(name)[1]].fill, pieces[0].values.dtype)
        for row, start, values in pieces:
            first, *rest = values.shape
            joined[row, start : start + first][(slice(None), *(slice(n) for n in rest))] = values
        return joined

    def _context(self, row: int, token: int) -> list[int]:
        """The ids of a recorded token and of all before it in its sequence, recorded or not."""
        each = next(each for each in reversed(self._passes) if each.start <= token)
        earlier = each.earlier[row].read().tolist()
        return earlier + each.tokens[row, : token - each.start + 1].tolist()
