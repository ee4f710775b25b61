"""One sequence of tokens with its cache, and how much of a new prompt it spares reading."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .. import cache as caches
from ..cache import LayerCache
from ..cache.history import History
from ..cache.images import keyed
from ..cache.sequence import history_of, restore_rings
from ..models import Model
from ..ops.cursor import RING_SLACK

CHUNK = 2048
"""The most tokens of a prompt that are read in one go."""


class PrefixKey(NamedTuple):
    """What the prefix cache matches a prompt against. It holds none of the sequence's arrays."""

    tokens: np.ndarray
    """The ids, with each image's span replaced by its digest."""
    spans: Sequence[Sequence[int]]
    """The first and last of each run of lengths to which it can be trimmed without recomputing.

    That of the prompt's checkpoint comes last.
    """
    salts: Sequence[tuple[int, str]]
    """As in `History`."""

    def shared(self, tokens: np.ndarray, salt: str) -> int:
        """How many of `tokens` it starts with, and read under `salt`."""
        count = min(len(tokens), len(self.tokens))
        ends = [*(at for at, _ in self.salts[1:]), count]
        for (at, digest), end in zip(self.salts, ends, strict=True):
            if at < end and digest != salt:
                count = min(count, at)
        return common_length(tokens[:count], self.tokens)

    def reach(self, tokens: np.ndarray, salt: str) -> int:
        """How many of `tokens` it saves reading."""
        shared = self.shared(tokens, salt)
        return max((min(last, shared) for first, last in self.spans if first <= shared), default=0)


class RecentHidden(NamedTuple):
    """The model's hidden states at the latest positions.

    A drafter attends only to a sliding window, which it can rebuild from these, so the prefix cache
    need keep nothing else for it.
    """

    end: int = 0
    parts: tuple[tuple[mx.array, int], ...] = ()
    """Hidden states `[1, tokens, ...]`, and how many of their first tokens count."""

    @property
    def start(self) -> int:
        return self.end - sum(count for _, count in self.parts)

    def plus(self, hidden: mx.array, end: int, limit: int) -> RecentHidden:
        count = hidden.shape[1]
        follows = self.end == end - count and all(
            part.shape[2:] == hidden.shape[2:] for part, _ in self.parts[-1:]
        )
        parts = (*(self.parts if follows else ()), (hidden, count))
        spare = sum(count for _, count in parts) - limit
        while spare >= parts[0][1]:
            spare, parts = spare - parts[0][1], parts[1:]
        return RecentHidden(end, parts)

    def cut_to(self, end: int) -> RecentHidden:
        parts, extra = self.parts, self.end - end
        while extra > 0 and parts:
            hidden, count = parts[-1]
            parts = (*parts[:-1], (hidden, count - extra)) if count > extra else parts[:-1]
            extra -= count
        return RecentHidden(end, parts if end <= self.end else ())

    def since(self, start: int) -> mx.array:
        wanted, found = self.end - start, []
        for hidden, count in reversed(self.parts):
            if wanted <= 0:
                break
            found.append(hidden[:, max(count - wanted, 0) : count])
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
    recent: RecentHidden


@dataclass(eq=False)
class CachedSequence:
    cache: list[LayerCache]
    hidden_layers: tuple[int, ...] = ()
    """Those whose hidden states its drafter needs."""
    recent: RecentHidden = field(default_factory=RecentHidden)
    checkpoint: PromptCheckpoint | None = None
    epoch: object = None
    """Tells a prefix cache whether the model has changed since this was read."""

    @property
    def history(self) -> History:
        return history_of(self.cache)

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

    def prefix_key(self) -> PrefixKey:
        history = self.history
        spans = [(at, at) for at in history.snapshots]
        spans += [] if history.stale else [(history.floor, history.length)]
        spans += [(self.checkpoint.floor, self.checkpoint.length)] if self.checkpoint else []
        return PrefixKey(keyed(history.tokens.read(), history.images), spans, history.salts)

    def fork(self) -> CachedSequence:
        return replace(self, cache=caches.fork(self.cache))

    def at(self, position: int) -> CachedSequence:
        """A copy that stands at `position`, which must lie in one of its prefix key's spans."""
        cache, recent, mark = caches.fork(self.cache), self.recent, self.checkpoint
        caches.trim(cache, self.length - position)
        if mark and mark.floor <= position <= mark.length:
            restore_rings(cache, mark.rings, mark.floor)
            recent = mark.recent
        kept = mark if mark and mark.length <= position else None
        return replace(self, cache=cache, recent=recent.cut_to(position), checkpoint=kept)

    def checkpoint_prompt(self) -> None:
        history = self.history
        if history.length and not history.stale:
            rings = [{name: e.arrays[name] for name in e.layout.rings} for e in self.cache]
            self.checkpoint = PromptCheckpoint(history.floor, history.length, rings, self.recent)

    def drop(self, count: int) -> None:
        """Take back a few tokens that were read since the prompt's checkpoint."""
        if count > 0:
            caches.trim(self.cache, count)
            self.recent = self.recent.cut_to(self.length)

    def read(self, model: Model, tokens: np.ndarray, keep_hidden: bool) -> mx.array:
        """Read some of a prompt, and give its logits, still lazy. A drafter needs `keep_hidden`."""
        limit = hidden_kept(model)
        if len(tokens) <= limit:
            self.catch_up(model, keep_hidden)
        ids = mx.array(tokens[None])
        logits, hidden = model.read(ids, self.cache, hidden_layers=self.hidden_layers)
        # After an early exit they would cost a pass of the decoder, and `catch_up` gives them.
        if keep_hidden and not self.history.deferred:
            self.recent = self.recent.plus(mx.contiguous(hidden[:, -limit:]), self.length, limit)
        return logits

    def prefill(self, model: Model, tokens: np.ndarray, keep_hidden: bool) -> None:
        """`read`, and wait. The logits are never computed."""
        self.read(model, tokens, keep_hidden)
        self.wait()

    def catch_up(self, model: Model, keep_hidden: bool) -> None:
        """Finish any work that prefill deferred, so that the rings hold the whole state."""
        hidden = model.catch_up(self.cache, hidden_layers=self.hidden_layers)
        if hidden is not None and keep_hidden:
            self.recent = self.recent.plus(hidden, self.length, hidden_kept(model))

    def wait(self) -> None:
        """Compute all that is pending, since no other thread could."""
        arrays = [entry.arrays for entry in self.cache]
        history, recent = self.history, [part for part, _ in self.recent.parts]
        mx.eval(
            arrays, dict(history.snapshots), recent, history.deferred and history.deferred.arrays
        )


def hidden_kept(model: Model) -> int:
    """How many of the latest hidden states a drafter can need, even after a short trim."""
    return model.config.sliding_window + RING_SLACK


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens the two start with alike."""
    count = min(len(first), len(second))
    differences = np.flatnonzero(first[:count] != second[:count])
    return int(differences[0]) if len(differences) else count
