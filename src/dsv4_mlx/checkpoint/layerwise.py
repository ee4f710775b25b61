"""Runs a checkpoint with one layer in memory at a time, so that it need not fit the machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import mlx.core as mx

from ..backend.residency import wire_memory
from ..cache import Step
from ..cache.history import History
from ..models import Model
from ..models.v4.model import Block
from ..ops.index_scores import KEY_BLOCK
from ..progress import bar
from ..runner.protocol import Carry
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

    def run(
        self,
        windows: Sequence[Sequence[int]],
        title: str,
        watch: Watch = lambda *_: nullcontext(),
    ) -> list[tuple[Step, Carry]]:
        """Each window, read from position 0, through all but the head."""
        wire_memory()
        model, cache = self._model, self._model.make_cache()
        steps = [Step.at(model.backend, mx.array([w], mx.int32), [0], [len(w)]) for w in windows]
        for step in steps:
            step.inputs = model.host_inputs(step.tokens, [History()])
        with self._loaded("embed"):
            carries = [model.forward(step, cache, None, range(0), head=False) for step in steps]
            mx.eval(carries)
        with bar(title, len(model.layers) * len(windows), " passes") as progress:
            for index, layer in enumerate(model.layers):
                with self._loaded(f"layers.{index}."), watch(index, layer):
                    for n, step in enumerate(steps):
                        cache, span = model.make_cache(), range(index, index + 1)
                        cache[index].reserve(1, step.tokens.size, growth=4 * KEY_BLOCK)
                        carries[n] = model.forward(step, cache, carries[n], span, head=False)
                        mx.eval(carries[n])
                        progress.update()
        return list(zip(steps, carries, strict=True))

    def logits(self, windows: Sequence[Sequence[int]], title: str) -> Iterator[mx.array]:
        """`[1, tokens, vocabulary]` for each window."""
        passes = self.run(windows, title)
        with self._loaded("hc_head.", "norm", "head"):
            for step, carry in passes:
                yield self._model.forward(step, [], carry, range(0)).logits

    @contextmanager
    def _loaded(self, *prefixes: str) -> Iterator[None]:
        entries = [entry for entry in self._entries if entry.slot.path.startswith(prefixes)]
        for entry in entries:
            mx.eval(entry.slot.fill(entry.read(self._read, require_now)).planes)
        try:
            yield
        finally:
            for entry in entries:
                entry.slot.fill(entry.outline())
            mx.clear_cache()
