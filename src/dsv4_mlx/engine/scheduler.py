"""Continuous batching: many generations at once, with prompts read between decode steps.

mlx-lm's `BatchGenerator` does not serve here. It copies every sequence's cache when one joins or
leaves, cuts prompts by tokens and not by time, and does not draft.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from ..checkpoint.memory import cache_bytes, capacity
from ..models import Model
from ..models.drafter import Drafter
from ..ops.cursor import RING_SLACK
from ..runner.runner import DECODE_TOKENS
from .batch import SPARE_BYTES, room_for
from .decoding import DecodeLoop
from .generation import Generation
from .picker import BadLogits
from .prefix_cache import PrefixCache
from .sequence import CHUNK, CachedSequence, common_length, hidden_kept

SLICE_SECONDS = 0.25
"""How long one slice of a prompt should take while other generations are under way."""
_LEAST_SLICE = 64
"""Tokens. A shorter slice would hardly be quicker, since it still reads most of the experts."""
_DECODE_SHARE = 0.5
"""Decoding then gets this much of the time that the slice took."""


class Scheduler:
    """Call `step` while it holds any generations, and take their pieces after each.

    A generation that is `finished` has left, and its cache has been stored.
    """

    def __init__(
        self, model: Model, drafter: Drafter | None, prefixes: PrefixCache, most: int, lookup: bool
    ) -> None:
        self._model, self._drafter, self._prefixes, self._most = model, drafter, prefixes, most
        self._lookup = lookup
        # The other half is for a pass's scratch memory, and for the prefix cache.
        self._budget = max(capacity().nbytes - mx.get_active_memory(), 0) / 2
        self._loop = self._new_loop()
        self._held: list[Generation] = []
        """All of them, oldest first."""
        self._reading: dict[Generation, int] = {}
        """Those still on their prompts, each with the tokens that its next slice should have."""
        self._too_long = CHUNK
        """The shortest slice that has taken too long since a generation was last added."""
        self._slices = 0
        self._stalled = self._decode_until = 0.0

    def has_room(self, longest: int) -> bool:
        """Whether one more generation, of up to `longest` tokens, may start now.

        Every slot of a batch is as long as the longest. A lone generation always starts.
        """
        if not 0 < len(self._held) < self._most:
            return not self._held
        room = room_for(max(longest, *(each.longest for each in self._held)))
        return (len(self._held) + 1) * cache_bytes(self._model, room) <= self._budget

    def add(self, generation: Generation) -> None:
        """Start it from the longest prefix that is cached, or that another generation has read."""
        try:
            running = self._closest_running(generation)
            generation.start_from(self._prefixes.fetch(generation.prefix, running))
        except Exception as error:
            return generation.fail(error)
        self._held.append(generation)
        self._reading[generation], self._too_long = 2 * _LEAST_SLICE, CHUNK

    def cancel(self, generation: Generation) -> None:
        """End it where it stands. What it has read is kept."""
        with self._decoding():
            if generation in self._loop.generations:
                self._loop.cancel(generation)
        generation.finished = True
        self._retire()

    def step(self) -> None:
        """Read one slice of a prompt, or decode one step."""
        started = time.perf_counter()
        if self._reading and not (self._loop.generations and started < self._decode_until):
            self._read_slice()
            # Several short prompts are read in a row, so that they join the batch together.
            self._stalled += (now := time.perf_counter()) - started
            if self._stalled >= SLICE_SECONDS / 2:
                self._decode_until = now + _DECODE_SHARE * min(self._stalled, 5 * SLICE_SECONDS)
                self._stalled = 0.0
        elif self._loop.generations:
            with self._decoding():
                self._loop.step()
        self._retire()

    def close(self) -> None:
        """Cancel what is left, and wait until every cache is on disk."""
        for generation in list(self._held):
            self.cancel(generation)
        self._prefixes.flush()

    def _read_slice(self) -> None:
        # In turns: the shortest, so that a short request starts soon, and the oldest, so that a
        # long one is never starved.
        self._slices += 1
        waiting = list(self._reading)
        generation = min(waiting, key=lambda each: each.unread) if self._slices % 2 else waiting[0]
        try:
            if generation.unread:
                # Joining has a turn of its own, since it may resize the batch and trace new steps.
                return self._read(generation)
            generation.finish_prompt()
        except Exception as error:
            return generation.fail(error)
        del self._reading[generation]
        with self._decoding():
            self._loop.join(generation)

    def _read(self, generation: Generation) -> None:
        """Read a slice, and hand it to the others whose prompts start in the same way."""
        sequence, planned = generation.sequence, self._reading[generation]
        count = CHUNK if len(self._held) == 1 else planned
        if self._model.streaming:
            # Even a short slice would read most of the experts from disk, so the others must wait.
            count = self._model.streaming.prefill_tokens
        if sequence.history.deferred:
            # A shorter slice would first make V4.1's decoder catch up, which takes far longer.
            count = max(count, hidden_kept(self._model) + 1)
        if generation.unread <= count + DECODE_TOKENS:
            count = generation.unread
        followers = {
            other: shared
            for other in self._reading
            if other is not generation
            and (shared := common_length(generation.prefix, other.prefix))
            > max(sequence.length, other.sequence.length, RING_SLACK)
        }
        count = min([count, *(shared - sequence.length for shared in followers.values())])
        started = time.perf_counter()
        generation.read_prompt(count)
        seconds = time.perf_counter() - started
        if count >= planned or seconds > SLICE_SECONDS:
            fitting = min(int(count * SLICE_SECONDS / seconds), 4 * count, CHUNK)
            if seconds > SLICE_SECONDS:
                self._too_long = min(self._too_long, count)
            elif count + _LEAST_SLICE < self._too_long:
                # Much of a short slice's time is fixed, so a longer one may fit all the same.
                fitting = max(fitting, count + _LEAST_SLICE)
            self._reading[generation] = max(fitting // _LEAST_SLICE, 1) * _LEAST_SLICE
        for other in followers:
            if other.sequence.length < sequence.length:
                other.start_from(sequence.fork())

    def _closest_running(self, generation: Generation) -> CachedSequence | None:
        """A copy of the running sequence whose prompt has the most in common with this one's."""
        shared = {other: common_length(generation.prefix, other.prefix) for other in self._held}
        for other in self._reading:
            shared[other] = min(shared[other], other.sequence.length)
        closest = max(shared, key=shared.__getitem__, default=None)
        if closest is None or shared[closest] <= RING_SLACK:
            return None
        return closest.sequence if closest in self._reading else self._loop.copy_of(closest)

    def _retire(self) -> None:
        """Let go of the finished generations, and store their caches."""
        for generation in [each for each in self._held if each.finished]:
            self._held.remove(generation)
            decoded = self._reading.pop(generation, None) is None
            if isinstance(generation.error, BadLogits):
                self._prefixes.clear()  # It may have started from a sequence that is bad too.
            elif generation.error is None:
                try:
                    self._store(generation, decoded)
                except Exception as error:
                    generation.fail(error)
            del generation.sequence

    def _store(self, generation: Generation, decoded: bool) -> None:
        sequence = generation.sequence
        if self._held:
            # An unread last token is left for the next turn, since a pass would hold up the rest.
            sequence.drop(sequence.length - len(generation.tokens))
        elif decoded:
            generation.align(sequence)
        sequence.wait()
        self._prefixes.insert(sequence)
        self._prefixes.persist(sequence, wait=not self._held)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """A fault of a whole pass, such as a lack of memory, ends the generations in it."""
        try:
            yield
        except Exception as error:
            for generation in self._held:
                if generation not in self._reading:
                    generation.fail(error)
            self._loop = self._new_loop()

    def _new_loop(self) -> DecodeLoop:
        spare = min(self._budget, SPARE_BYTES)
        return DecodeLoop(self._model, self._drafter, self._most, spare, lookup=self._lookup)
