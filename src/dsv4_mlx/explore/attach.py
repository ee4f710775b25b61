"""The backend that a model has inside `record` and `steer`."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..backend import Backend, Op
from ..cache import LayerCache, Step
from ..errors import Error
from ..layers.block import Block
from ..models import Model
from ..ops.hyper_mix import Streams


class Hook:
    """One open `with` block. Layers are given by number."""

    digest = ""
    """Of what it does to activations; empty for a hook that only looks."""

    def enter(self, layer: int, step: Step, cache: LayerCache) -> None:
        """A layer begins."""

    def saw(self, op: Op, args: tuple[Any, ...], result: Any) -> None:
        """An op ran."""

    def tap(self, layer: int, sublayer: str, streams: Streams) -> Streams:
        """As `Backend.tap`."""
        return streams


class Hooked(Backend):
    """Runs every op on the backend that the model had, so kernels stay in use."""

    def __init__(self, base: Backend, numbers: dict[int, int], hooks: tuple[Hook, ...]) -> None:
        super().__init__(base.target, strict=base.strict)
        self.base, self.fallbacks, self.hooks = base, base.fallbacks, hooks
        self._numbers, self._replaying = numbers, False
        self._editors = [hook for hook in hooks if hook.digest]
        self._watchers = [hook for hook in hooks if not hook.digest]
        digests = "".join([base.alterations, *(hook.digest for hook in self._editors)])
        self._digest = digests and hashlib.sha256(digests.encode()).hexdigest()[:32]

    @property
    def compiles(self) -> bool:
        return self.base.compiles and not self._watchers

    @property
    def alterations(self) -> str:
        return self._digest

    @property
    def watched(self) -> bool:
        return bool(self._watchers)

    @property
    def _watching(self) -> list[Hook]:
        return [] if self._replaying else self._watchers

    # Compiled steps are kept by backend, so the same steering in a later block finds them again.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hooked) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.base, self._digest, *self._watchers

    def run(self, op: Op, *args: Any) -> Any:
        result = self.base.run(op, *args)
        for hook in self._watching:
            hook.saw(op, args, result)
        return result

    def enter(self, layer: Block, step: Step, cache: LayerCache) -> None:
        # A drafter's layers have no number, and are neither recorded nor steered.
        if (number := self._numbers.get(id(layer))) is not None:
            for hook in self._watching:
                hook.enter(number, step, cache)

    def tap(self, layer: Block, sublayer: str, streams: Any) -> Any:
        if (number := self._numbers.get(id(layer))) is not None:
            # Editors go first however blocks nest, so a trace holds what the model went on with.
            for hook in (*self._editors, *self._watching):
                streams = hook.tap(number, sublayer, streams)
        return streams

    @contextmanager
    def replaying(self) -> Iterator[None]:
        self._replaying = True
        try:
            yield
        finally:
            self._replaying = False

    def without_kernels(self) -> Backend:
        return Hooked(self.base.without_kernels(), self._numbers, self.hooks)


def layers_of(model: Model) -> dict[int, Block]:
    """By number. One rank of a pipeline holds only some."""
    if not isinstance(model, Model):
        raise Error(
            f"This needs a model from dsv4_mlx.load, not a {type(model).__name__}. "
            "Note that load returns a pair: model, tokenizer = dsv4_mlx.load(...)."
        )
    return dict(enumerate(model.layers, getattr(model, "first_layer", 0)))


def attach(model: Model, hook: Hook) -> None:
    base, hooks = _parts(model.backend)
    _install(model, base, (*hooks, hook))


def detach(model: Model, hook: Hook) -> None:
    # Not "restore the previous backend": blocks inside generators can close in any order.
    base, hooks = _parts(model.backend)
    _install(model, base, tuple(other for other in hooks if other is not hook))


def _parts(backend: Backend) -> tuple[Backend, tuple[Hook, ...]]:
    return (backend.base, backend.hooks) if isinstance(backend, Hooked) else (backend, ())


def _install(model: Model, base: Backend, hooks: tuple[Hook, ...]) -> None:
    numbers = {id(layer): number for number, layer in layers_of(model).items()}
    model.backend = Hooked(base, numbers, hooks) if hooks else base
