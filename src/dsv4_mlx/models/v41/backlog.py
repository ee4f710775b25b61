"""What V4.1's decoder has yet to read, after a prompt left the model early."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ...hooks import Hooks


class Backlog(NamedTuple):
    """Immutable, like the `History` that holds it. It is never saved."""

    start: int
    """The position of the first token of `pieces`."""
    joined: bool
    """Whether the decoder's windows stand at `start`. If not, they hold nothing of use."""
    hooks: Hooks
    """Those that the encoder ran under. The decoder must run under the same."""
    hidden_layers: tuple[int, ...]
    pieces: tuple[list[mx.array], ...] = ()
    """The encoder's outputs for each chunk, every one `[1, tokens, ...]`."""

    @property
    def end(self) -> int:
        return self.start + sum(piece[0].shape[1] for piece in self.pieces)

    @property
    def arrays(self) -> list[mx.array]:
        return [array for piece in self.pieces for array in piece]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def plus(self, piece: list[mx.array]) -> Backlog:
        return self._replace(pieces=(*self.pieces, piece))

    def since(self, position: int) -> Backlog:
        """Without the pieces that end at or before `position`."""
        start, pieces = self.start, self.pieces
        while pieces and start + pieces[0][0].shape[1] <= position:
            start, pieces = start + pieces[0][0].shape[1], pieces[1:]
        return self._replace(start=start, joined=self.joined and start == self.start, pieces=pieces)

    def between(self, start: int, stop: int) -> list[mx.array]:
        at = slice(start - self.start, stop - self.start)
        return [mx.concatenate(list(each), 1)[:, at] for each in zip(*self.pieces, strict=True)]
