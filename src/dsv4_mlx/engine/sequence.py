"""One sequence of tokens with its cache, and how much of a new prompt it can stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .. import cache as caches
from ..cache import LayerCache
from ..cache.history import History
from ..cache.images import Image, keyed
from ..cache.sequence import histories_of
from ..models import Model
from ..ops.cursor import RING_SLACK


class PrefixKey(NamedTuple):
    """What decides whether a timeline is of use, without its arrays."""

    tokens: np.ndarray
    """With images `keyed`."""
    spans: Sequence[Sequence[int]]
    """First and last of each run of positions that it can go back to without recomputing.

    The bookmark's comes last.
    """
    alterations: Sequence[tuple[int, str]]
    """As in `History`."""

    def shared(self, tokens: np.ndarray, alterations: str) -> int:
        """How many of `tokens` it starts with, and read under `alterations`."""
        count = min(len(tokens), len(self.tokens))
        ends = [*(at for at, _ in self.alterations[1:]), count]
        for (at, digest), end in zip(self.alterations, ends, strict=True):
            if at < end and digest != alterations:
                count = min(count, at)
        differences = np.flatnonzero(tokens[:count] != self.tokens[:count])
        return int(differences[0]) if len(differences) else count

    def reach(self, tokens: np.ndarray, alterations: str) -> int:
        """How many of `tokens` it saves reading."""
        shared = self.shared(tokens, alterations)
        return max((min(last, shared) for first, last in self.spans if first <= shared), default=0)


class RecentHidden(NamedTuple):
    """The trunk's features at the latest positions.

    A drafter sees only a window, whose rows follow from these, so it needs no other state kept.
    """

    end: int = 0
    parts: tuple[tuple[mx.array, int], ...] = ()
    """Features `[1, tokens, ...]`, and how many of their first tokens count."""

    @property
    def start(self) -> int:
        return self.end - sum(count for _, count in self.parts)

    def plus(self, features: mx.array, end: int, limit: int) -> RecentHidden:
        count = features.shape[1]
        follows = self.end == end - count and all(
            part.shape[2:] == features.shape[2:] for part, _ in self.parts[-1:]
        )
        parts = (*(self.parts if follows else ()), (features, count))
        spare = sum(count for _, count in parts) - limit
        while spare >= parts[0][1]:
            spare, parts = spare - parts[0][1], parts[1:]
        return RecentHidden(end, parts)

    def cut_to(self, end: int) -> RecentHidden:
        parts, extra = self.parts, self.end - end
        while extra > 0 and parts:
            features, count = parts[-1]
            parts = (*parts[:-1], (features, count - extra)) if count > extra else parts[:-1]
            extra -= count
        return RecentHidden(end, parts if end <= self.end else ())

    def since(self, start: int) -> mx.array:
        wanted, found = self.end - start, []
        for features, count in reversed(self.parts):
            if wanted <= 0:
                break
            found.append(features[:, max(count - wanted, 0) : count])
            wanted -= count
        return mx.concatenate(found[::-1], axis=1)


class PromptCheckpoint(NamedTuple):
    """Every layer's rings at the end of the last prompt.

    The next prompt often leaves the sequence just there: the reply is asked for again, or comes
    back without its reasoning. The nearest snapshot could be 1,023 tokens earlier.
    """

    floor: int
    length: int
    rings: list[dict[str, mx.array]]
    trail: RecentHidden


@dataclass(eq=False)
class CachedSequence:
    cache: list[LayerCache]
    trail: RecentHidden = field(default_factory=RecentHidden)
    bookmark: PromptCheckpoint | None = None

    @property
    def history(self) -> History:
        return (histories_of(self.cache) or (History(),))[0]

    @property
    def length(self) -> int:
        return self.cache[0].offset

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.cache)

    @property
    def least_bytes(self) -> int:
        """Of the compressed rows alone, with no room to spare."""
        return int(self.length * sum(entry.layout.bytes_per_token for entry in self.cache))

    def outline(self) -> PrefixKey:
        history = self.history
        spans = [(at, at) for at in history.snapshots]
        spans += [] if history.stale else [(history.floor, history.length)]
        spans += [(self.bookmark.floor, self.bookmark.length)] if self.bookmark else []
        return PrefixKey(keyed(history.tokens.read(), history.images), spans, history.alterations)

    def fork(self) -> CachedSequence:
        return replace(self, cache=caches.fork(self.cache))

    def at(self, position: int) -> CachedSequence:
        """A copy that stands at `position`, which must lie in one of the outline's spans."""
        cache, trail, mark = caches.fork(self.cache), self.trail, self.bookmark
        caches.trim(cache, self.length - position)
        (history,) = histories_of(cache)
        if mark and mark.floor <= position <= mark.length:
            for entry, rings in zip(cache, mark.rings, strict=True):
                entry.arrays |= rings
            cache[0].histories = (history._replace(floor=mark.floor, backlog=None),)
            trail = mark.trail
        kept = mark if mark and mark.length <= position else None
        return CachedSequence(cache, trail.cut_to(position), kept)

    def show(self, images: Sequence[Image]) -> None:
        """Make these the images of the sequence. Those that it has read must be among them."""
        if self.history.images:
            self.cache[0].histories = (self.history._replace(images=tuple(images)),)
        else:
            for image in images:
                caches.attach_image(self.cache, image)

    def set_bookmark(self) -> None:
        history = self.history
        if history.length and not history.stale:
            rings = [{name: e.arrays[name] for name in e.layout.rings} for e in self.cache]
            self.bookmark = PromptCheckpoint(history.floor, history.length, rings, self.trail)

    def drop(self, count: int) -> None:
        """Take back a few tokens that were read since the bookmark was set."""
        if count > 0:
            caches.trim(self.cache, count)
            self.trail = self.trail.cut_to(self.length)

    def step(self, model: Model, tokens: mx.array, traced: bool) -> mx.array:
        """The logits after each of a few tokens. If `traced`, the trail follows."""
        logits, features = model.read(tokens, self.cache)
        if not traced:
            return logits
        self.trail = self.trail.plus(features, self.length, trail_length(model))
        return mx.depends(logits, features)

    def prefill(self, model: Model, tokens: np.ndarray, traced: bool) -> None:
        """Read many tokens, and wait. Their logits are never computed."""
        limit = trail_length(model)
        if len(tokens) <= limit:
            self.catch_up(model, traced)
        features = model.read(mx.array(tokens[None]), self.cache)[1]
        # After an early exit they would cost a pass of the decoder, and `catch_up` gives them.
        if traced and not self.history.backlog:
            self.trail = self.trail.plus(mx.contiguous(features[:, -limit:]), self.length, limit)
        del features
        self.wait()

    def catch_up(self, model: Model, traced: bool) -> None:
        """Finish what V4.1's early exit left, so that the rings hold the whole state."""
        if (features := model.catch_up(self.cache)) is not None and traced:
            self.trail = self.trail.plus(features, self.length, trail_length(model))

    def wait(self) -> None:
        """Compute all that is pending, since no other thread could."""
        arrays = [entry.arrays for entry in self.cache]
        history, trail = self.history, [part for part, _ in self.trail.parts]
        mx.eval(arrays, dict(history.snapshots), trail, history.backlog and history.backlog.pieces)


def trail_length(model: Model) -> int:
    return model.config.sliding_window + RING_SLACK
