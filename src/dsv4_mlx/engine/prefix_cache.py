"""The prefix cache: sequences that a model has read, in memory and on disk, found by prefix."""

from __future__ import annotations

import copy
import os

import numpy as np

from ..errors import Error
from ..models import Model
from . import cache_file
from .disk_cache import DiskCache, path_of
from .fingerprint import Fingerprint
from .memory_cache import MemoryCache
from .sequence import CachedSequence

PathLike = str | os.PathLike[str]


class PrefixCache:
    """Any number of clients can share one, since what it hands out is always a copy."""

    def __init__(self, model: Model, folder: PathLike | None = None, budget: int = 0) -> None:
        self._model, self._memory = model, MemoryCache()
        self._disk = None if folder is None else DiskCache(folder, budget)
        self._fingerprint, self._epoch = Fingerprint(model), object()

    def fork(self) -> PrefixCache:
        """One that starts with the same sequences in memory, and shares the folder."""
        other = copy.copy(self)
        other._memory, other._fingerprint = self._memory.fork(), copy.copy(self._fingerprint)
        return other

    def keep_more(self, count: int) -> None:
        """Keep `count` more sequences in memory, for as many more conversations at a time."""
        self._memory.extra = count

    def empty(self) -> CachedSequence:
        return CachedSequence(self._model.make_cache(), epoch=self._epoch)

    def is_current(self, sequence: CachedSequence) -> bool:
        """Whether the model's weights and settings are still those that read `sequence`."""
        self._follow_model()
        return sequence.epoch is self._epoch

    def clear(self) -> None:
        """Forget all that is in memory, and disown the sequences that were handed out."""
        self._memory.clear()
        self._epoch = object()

    def insert(self, sequence: CachedSequence) -> None:
        """Keep a copy in memory."""
        if self.is_current(sequence):
            self._memory.add(sequence.fork())

    def fetch(self, tokens: np.ndarray, running: CachedSequence | None = None) -> CachedSequence:
        """A sequence that has read the longest prefix of `tokens` that can be had for free.

        `running` is one more to choose from: that of a reply which is still under way.
        """
        self._follow_model()
        return self._closest(tokens, running)

    def exchange(self, sequence: CachedSequence, tokens: np.ndarray) -> CachedSequence:
        """`insert`, then `fetch`. It spares a look at the model, which takes milliseconds."""
        self.insert(sequence)
        return self._closest(tokens, None)

    def _closest(self, tokens: np.ndarray, running: CachedSequence | None) -> CachedSequence:
        salt = self._model.hooks.salt
        source, reach = self._memory.best(tokens, salt)
        if running and running.epoch is self._epoch:
            theirs = running.prefix_key().reach(tokens, salt)
            source, reach = (running, theirs) if theirs > reach else (source, reach)
        if self._disk and reach < len(tokens):
            # Loading a file takes as long as computing a few of its tokens, so it must gain more.
            beyond = reach + reach // 256
            found = self._disk.best(tokens, salt, self._fingerprint.digest(), beyond)
            source, reach = found or (source, reach)
        return self._hand_out(source.at(reach) if source else self.empty())

    def persist(self, sequence: CachedSequence, wait: bool = True) -> None:
        """Write it to the folder, if there is one. A failure is only a warning."""
        if self._disk and self.is_current(sequence):
            self._disk.keep(sequence, self._fingerprint.digest(), wait)

    def flush(self) -> None:
        """Wait for the writes that `persist` did not wait for."""
        if self._disk:
            self._disk.flush()

    def save(self, sequence: CachedSequence, path: PathLike) -> None:
        """Write it to a file of the caller's choice."""
        sequence = sequence if self.is_current(sequence) else self.empty()
        try:
            cache_file.write(path_of(path), sequence, self._fingerprint.digest())
        except OSError as error:
            raise Error(f"Cannot write {path}: {error.strerror}. Choose another place.") from None

    def load(self, path: PathLike, replaces: CachedSequence) -> CachedSequence:
        """The sequence in a file that `save` wrote. The one that it `replaces` stays in memory."""
        self._follow_model()
        try:
            sequence = cache_file.read(path_of(path), self._fingerprint.digest())
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        except Error as error:
            raise Error(f"{path}: {error}") from None
        if sequence.length and self._model.hooks.salt not in sequence.history.read_under(0):
            raise Error(
                f"{path} was made under other steering or edits than are in force now. "
                "Load it under the same steering, or read the prompt again."
            )
        self.insert(replaces)
        return self._hand_out(sequence)

    def _hand_out(self, sequence: CachedSequence) -> CachedSequence:
        sequence.epoch = self._epoch
        self._memory.make_room(sequence)
        return sequence

    def _follow_model(self) -> None:
        if self._fingerprint.changed():
            self.clear()
