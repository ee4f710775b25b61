"""`Streaming`: what a streamed model holds as `model.streaming`, and how it gets one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..checkpoint import adapters, build, memory
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.folder import Folder
from ..checkpoint.matching import Entry
from ..models import Model
from ..progress import amount, say
from .budget import Budget
from .experts import StreamedMoE, refusal
from .runner import StreamedRunner
from .slots import Counters
from .sources import is_streamed
from .stages import Stages
from .store import ExpertStore
from .sweep import SWEEP_TOKENS


class Streaming:
    """Copies of a model share it, and take turns."""

    prefill_tokens = SWEEP_TOKENS
    """How many of a prompt's tokens to pass in one call, since each call reads the file once."""

    def __init__(self, store: ExpertStore, automatic: bool) -> None:
        self.store, self.stages, self._automatic = store, Stages(store), automatic
        self._lock, self._unfinished = threading.RLock(), False
        self._local = threading.local()

    def __deepcopy__(self, memo: dict[int, Any]) -> Streaming:
        return self

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    @property
    def digest(self) -> str:
        return self.store.digest

    def counters(self) -> Counters:
        """Since the model was loaded. Subtract an earlier result for a span of time."""
        return replace(self.store.counters)

    @contextmanager
    def in_use(self, tokens: int) -> Iterator[None]:
        """Surrounds one call of the model."""
        with self._lock:
            # Not in an `except` clause alone, which a second Ctrl-C could cut short.
            self._abandon_unfinished()
            self._unfinished = True
            try:
                self.store.begin_pass(0 if self.store.rehearsing else tokens)
                yield
                self.stages.close()
                self.store.finish_reads()
                self._unfinished = False
            finally:
                self._abandon_unfinished()

    @contextmanager
    def reporting(self, progress: Callable[[float], object]) -> Iterator[None]:
        """Have this thread's sweeps say, before each layer, what share of their work is done."""
        self._local.progress = progress
        try:
            yield
        finally:
            self._local.progress = None

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For a warm-up. Passes launch their kernels on whatever the slots hold, so their results
        are meaningless, but they read nothing and leave the pool as it was.
        """
        with self._lock:
            try:
                self.store.rehearsing = True
                yield
            finally:
                self.store.rehearsing = False

    def report(self, share: float) -> None:
        if progress := getattr(self._local, "progress", None):
            progress(share)

    def make_room(self, nbytes: int) -> None:
        """Keep fewer experts for the sake of a drafter, unless the user chose how many."""
        budget = self.store.budget
        left = budget.needs.room_for_experts(memory.capacity().nbytes) - nbytes
        if self._automatic and budget.needs.layer <= left < self.nbytes:
            with self.in_use(0):
                self.store.open(budget.divide(left))
            say(f"Keeping {amount(self.nbytes)} of experts, to make room for the drafter.")

    def _abandon_unfinished(self) -> None:
        if self._unfinished:
            self.stages.abandon()
            self.store.abandon()
            self._unfinished = False


def check_adapter(adapter: Folder | None) -> None:
    if adapter is not None and adapters.changes_routed_experts(adapter):
        raise refusal(f"The adapter in {adapter} changes the routed experts. It")


def fill(
    model: Model,
    entries: list[Entry],
    checkpoint: Checkpoint,
    budget: Budget,
    slots: dict[str, int],
    automatic: bool,
) -> None:
    """As `build.fill`, but the routed experts stay on disk, except for so many `slots`."""
    say(
        f"Streaming experts from disk, keeping {amount(budget.nbytes(slots))} of "
        f"{amount(budget.needs.experts)} in memory."
    )
    # The files first, so that a change to them while the other weights are read is noticed.
    store = ExpertStore(checkpoint.folder.path, budget)
    build.fill(model, [entry for entry in entries if not is_streamed(entry)], checkpoint)
    store.open(slots)
    streaming = Streaming(store, automatic)
    for number, layer in enumerate(model.layers):
        layer.ffn = StreamedMoE(layer.ffn, streaming.stages, number)
    model.streaming, model.runner = streaming, StreamedRunner(model.runner.policy)
    model.eval()
