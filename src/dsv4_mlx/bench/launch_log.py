"""Logs the exact kernel texts that a pass would launch, for counting launches and registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple
from unittest import mock

import mlx.core as mx

from ..backend import Backend, Op, Target
from ..backend.tuning import Tuning
from ..models import Model
from ..ops.small_inputs import DEVICE_FROM
from .measure import filled_cache


class Argument(NamedTuple):
    name: str
    dtype: mx.Dtype
    constant: bool = False


class Kernel(NamedTuple):
    """All that goes into a kernel's text. MLX compiles once for each different one."""

    name: str
    header: str
    body: str
    template: tuple[tuple[str, Any], ...]
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]


class LaunchLog(Backend):
    """Sends every op to its kernel, unchecked. A launch is noted, and its outputs are zeros."""

    def __init__(self, platform: Literal["metal", "cuda"], tuning: Tuning) -> None:
        super().__init__(Target(platform, tuning, builder=self._build, lazy=False))
        self.launches: list[tuple[Op, Kernel]] = []

    def run(self, op: Op, *args: Any) -> Any:
        assert self.target is not None
        self._op = op
        return op.kernel(self.target, *args)

    def read(self, model: Model, batch: int, tokens: int, context: int) -> mx.array:
        """The lazy logits of so many tokens after `context` others. `launches` starts afresh."""
        model.backend, self.launches = self, []
        with _never_evaluating():
            cache = filled_cache(model, context, batch) if context else model.make_cache()
            for entry in cache:
                for name, x in entry.arrays.items():
                    entry.arrays[name] = stand_in(x.shape, x.dtype)
            logits = model(mx.ones((batch, tokens), mx.int32), cache)
            model.catch_up(cache)
        return logits

    def _build(
        self, name: str, input_names: list[str], output_names: list[str], source: str, header: str
    ) -> Callable[..., list[mx.array]]:
        def launch(
            inputs: list[mx.array],
            template: list[tuple[str, Any]],
            output_shapes: list[Sequence[int]],
            output_dtypes: list[mx.Dtype],
            **_: Any,
        ) -> list[mx.array]:
            reads = (
                Argument(key, x.dtype, x.size < DEVICE_FROM)
                for key, x in zip(input_names, inputs, strict=True)
            )
            writes = map(Argument, output_names, output_dtypes)
            kernel = Kernel(name, header, source, tuple(template), tuple(reads), tuple(writes))
            self.launches.append((self._op, kernel))
            return list(mx.depends(list(map(stand_in, output_shapes, output_dtypes)), inputs))

        return launch


def stand_in(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Zeros that add nothing to a graph but a view of one number."""
    return mx.as_strided(mx.array([0], dtype), shape, [0] * len(shape))


@contextmanager
def _never_evaluating() -> Iterator[None]:
    """A long prompt is evaluated layer by layer while its graph is built, and so is a cache."""

    def skip(*_: Any) -> None:
        pass

    with mock.patch.multiple(mx, eval=skip, async_eval=skip):
        yield
