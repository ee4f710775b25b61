"""Runs a checkpoint with one layer in memory at a time, so that it need not fit the machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import mlx.core as mx

from ..cache import LayerCache, Step
from ..cache.history import History
from ..layers.block import Block
from ..layers.linear import project
from ..models import Model
from ..ops.hyper_mix import Streams
from ..ops.index_scores import KEY_BLOCK
from ..progress import bar
from .build import require_now
from .matching import Entry
from .tensors import Reader

Watch = Callable[[int, Block], AbstractContextManager[None]]
"""Gives a block that is open while a layer, with this number, reads all the windows."""


class Layerwise:
    def __init__(self, model: Model, entries: list[Entry], read: Reader) -> None:
        """`model` and `entries` are a `build.skeleton`."""
        self._model, self._entries, self._read = model, entries, read
        model.eval()

    def streams(
        self,
        windows: Sequence[Sequence[int]],
        title: str,
        watch: Watch = lambda *_: nullcontext(),
    ) -> list[Streams]:
        """What the last layer gives for each window, read from position 0."""
        model = self._model
        steps = [Step.at(model.backend, mx.array([w], mx.int32), [0], [len(w)]) for w in windows]
        for step in steps:
            step.inputs = model.inputs(step.tokens, [History()])
        with self._loaded("embed"):
            states = [model.embedded(step) for step in steps]
            mx.eval(states)
        with bar(title, len(model.layers) * len(windows), " passes") as progress:
            for number, layer in enumerate(model.layers):
                with self._loaded(f"layers.{number}."), watch(number, layer):
                    for n, step in enumerate(steps):
                        cache = LayerCache(model.layout(layer))
                        cache.reserve(1, step.tokens.size, growth=4 * KEY_BLOCK)
                        states[n] = layer(states[n], step, cache)
                        mx.eval(states[n])
                        progress.update()
        return states

    def logits(self, windows: Sequence[Sequence[int]], title: str) -> Iterator[mx.array]:
        """`[1, tokens, vocabulary]` for each window."""
        model, states = self._model, self.streams(windows, title)
        with self._loaded("hc_head.", "norm", "head"):
            for streams in states:
                x = model.hc_head(streams, model.norm, model.backend)[1]
                yield project(model.backend, x, precise=[model.head])[0]

    @contextmanager
    def _loaded(self, *prefixes: str) -> Iterator[None]:
        entries = [entry for entry in self._entries if entry.slot.path.startswith(prefixes)]
        for entry in entries:
            matrix = entry.read(self._read, require_now)
            mx.eval(matrix.planes)
            entry.slot.fill(matrix)
        try:
            yield
        finally:
            for entry in entries:
                entry.slot.fill(entry.outline())
            mx.clear_cache()
