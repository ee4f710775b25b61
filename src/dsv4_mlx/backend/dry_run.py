"""A backend that launches nothing, to find out which kernel variants a model needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .dispatch import Backend
from .op import Op
from .targets import Target


class Call(NamedTuple):
    op: Op
    launches: tuple[str, ...]
    """The name, grid and compile-time settings of each kernel that it launched."""


class _NoLaunches(Target):
    log: list[str]

    def launch(
        self,
        name: str,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]],
        **settings: Any,
    ) -> list[mx.array]:
        self.log.append(f"{name} {settings}")
        return [mx.zeros(shape, dtype) for shape, dtype in outputs.values()]


class DryRun(Backend):
    """Makes every choice that `target` would make, and gives zeros for each kernel's outputs."""

    def __init__(self, target: Target) -> None:
        self._idle = _NoLaunches(target.platform, target.tuning, lazy=False)
        super().__init__(self._idle)
        self.ops: dict[Op, None] = {}
        """The variants that were asked for, in order."""
        self.calls: set[Call] = set()

    def run(self, op: Op, *args: Any) -> Any:
        if op.unsupported():
            return op.reference(*args)
        self.ops[op], self._idle.log = None, []
        result = op.kernel(self._idle, *args)
        self.calls.add(Call(op, tuple(self._idle.log)))
        return result
