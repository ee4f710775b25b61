"""Early exit: V4.1's prompt tokens stop after the encoder, and the decoder reads only the tail.

Each decoder layer looks one window back, so the decoder as a whole reaches `lag` tokens back. A
long call runs the encoder and leaves its output in the history's `Backlog`. Its logits stay lazy,
on a graph that runs the decoder over that backlog: they are right if the caller looks at them, and
cost nothing if not, which is how mlx-lm reads a prompt. The first short call, or `model.catch_up`,
then fills the decoder's windows from the last `lag` tokens.

A backlog is not saved. A cache that is saved with one must read its tail again when it is loaded,
so call `model.catch_up(cache)` first. Snapshots leave the decoder's windows out as well, so a long
trim reads `lag` more tokens again than in V4.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import mlx.core as mx

from ...cache import LayerCache, Step, fork, snapshots
from ...cache.history import History
from ...cache.step import Built
from ...errors import Error
from ...ops.cursor import RING_SLACK
from ...runner.overlap import Flow
from ...runner.runner import Driver, Outputs
from .backlog import Backlog
from .inputs import in_images

if TYPE_CHECKING:
    from ..v4.model import Model
    from .model import Model41

EARLY_EXITS = ("exact", "bounded", "off")
"""`bounded` replays one window only, as DeepSeek's report does, and is an approximation."""
_HELD_BACK = 4
"""Encoder layers that take the GPU about as long as the whole decoder's graph takes the host."""


def lag(model: Model41) -> int:
    """How many tokens, the current one included, the decoder reads to give one token's logits."""
    if model.early_exit not in EARLY_EXITS:
        raise Error(f"early_exit is {model.early_exit!r}. Choose one of {', '.join(EARLY_EXITS)}.")
    layers = 1 if model.early_exit == "bounded" else len(model.layers) - model.split
    return layers * (model.config.sliding_window - 1) + 1


class SplitDriver(Driver):
    def _may_stop_early(self, model: Model, tokens: mx.array, cache: list[LayerCache]) -> bool:
        (batch, count), first = tokens.shape, cache[0]
        if batch > 1 or count <= max(model.config.sliding_window, RING_SLACK):
            return False
        padded = first.unpadded is not None and first.unpadded[0] < count
        return not (padded or model.backend.watched or model.training or model.early_exit == "off")

    def _is_behind(self, model: Model, history: History, early: bool) -> bool:
        if history.stale or (backlog := history.backlog) is None:
            return history.stale
        return not early or backlog.backend != model.backend or backlog.end != history.length

    def _mend(self, model: Model, row: list[LayerCache]) -> mx.array | None:
        model, (history,) = cast("Model41", model), row[0].histories
        if history.stale:
            start = history.last_snapshot(history.length - RING_SLACK - lag(model))
            snapshots.restore(row, start)
            backlog = Backlog(start, False, model.backend)
            row[0].histories = (row[0].histories[0]._replace(backlog=backlog),)
            self._read_again(model, row, history, start, early=True)
            (history,) = row[0].histories
        features = None
        if history.length:
            # Short trims go back as far as `floor`, so the windows must be right from there on.
            kept = model.config.sliding_window + RING_SLACK
            first, pace = history.length - kept, Flow(row, row).pace
            features = _decode(model, row, history, history.floor, first, pace)[1]
            mx.eval(features, [entry.arrays for entry in row])
        row[0].histories = (history._replace(backlog=None),)
        return features

    def _stop_early(
        self, model: Model, step: Step, work: list[LayerCache], after: History
    ) -> tuple[Outputs, History]:
        model, start = cast("Model41", model), after.length - step.tokens.shape[1]
        backlog = after.backlog or Backlog(start, True, model.backend)
        step.built = _spread(step.built, model.split, len(work) - 1)
        after = after._replace(backlog=backlog.plus(model.encode(step, work)))
        assert after.backlog is not None
        outputs = _decode(model, fork(work), after, start + 1, start, step.built)
        return outputs, after._replace(backlog=after.backlog.since(after.floor - lag(model)))


def _spread(pace: Built, split: int, last: int) -> Built:
    """Pace the encoder's last layers over the building of the decoder's, to keep the GPU busy."""
    first, paced = max(split - _HELD_BACK, 0), -1

    def built(number: int) -> None:
        nonlocal paced
        due = min(number, first + (number - first) * (split - first) // max(last - first, 1))
        while paced < due:
            paced += 1
            pace(paced)

    return built


def _decode(
    model: Model41, row: list[LayerCache], history: History, length: int, first: int, built: Built
) -> Outputs:
    """Run the decoder to the end of `history`, so that it is right for any `length` from that on.

    The outputs begin at position `first`, or with the first token that is read. `row` is updated.
    """
    backlog, stop = history.backlog, history.length
    assert backlog is not None
    start = max(backlog.start, length - lag(model))
    ids = history.tokens.last(stop - start)
    step = Step.at(backlog.backend, mx.array(ids[None]), [start], [stop - start])
    step.ringless = start > backlog.start or not backlog.joined
    if (visual := in_images(model, history, ids, start)).any():
        step.inputs = {"visual": mx.array(visual[None])}
    step.built = built
    for entry in row:
        entry.reserve(1, 0)  # A row that was taken from a batch has no room to spare.
    return model.decode(backlog.between(start, stop), step, row, max(first - start, 0))
