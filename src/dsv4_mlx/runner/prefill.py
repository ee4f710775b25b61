"""How a model reads a prompt, and how it recomputes a sequence after a long trim."""

from __future__ import annotations

from collections.abc import Callable

import mlx.core as mx

from ..cache import LayerCache, Step, sequence
from ..cache.history import History
from ..hooks import Hooks
from .protocol import Output, Runnable

Reread = Callable[[History, int, bool], None]
"""Reads a history's tokens again from a position on, deferring work or not."""


class PrefillPolicy:
    """Every token goes through every layer. A model may hand the runner a policy that defers
    some of that work, which then waits in `History.deferred`.
    """

    def defers(
        self, model: Runnable, tokens: mx.array, cache: list[LayerCache], hooks: Hooks
    ) -> bool:
        """Whether this chunk should go through `prefill` and not through the whole model."""
        return False

    def prefill(
        self, model: Runnable, step: Step, cache: list[LayerCache], after: History
    ) -> tuple[Output, History]:
        """Run a chunk of one sequence, and add to its new history what was deferred."""
        return model.forward(step, cache).output(), after

    def is_behind(
        self, history: History, hooks: Hooks, hidden_layers: tuple[int, ...], deferring: bool
    ) -> bool:
        """Whether `catch_up` must run before the next chunk."""
        return history.stale

    def catch_up(
        self,
        model: Runnable,
        cache: list[LayerCache],
        hooks: Hooks,
        hidden_layers: tuple[int, ...],
        reread: Reread,
    ) -> mx.array | None:
        """Bring one sequence's rings up to date. It may give the latest tokens' hidden states."""
        history = sequence.history_of(cache)
        start = history.last_snapshot(history.length)
        sequence.restore_snapshot(cache, start)
        reread(history, start, False)
        return None
