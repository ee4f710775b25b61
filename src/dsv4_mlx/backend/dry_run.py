"""A backend that launches nothing, to find out which kernel variants a model needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from .dispatch import Backend
from .op import Op
from .targets import Target


class _NoLaunches(Target):
    def launch(
        self,
        name: str,
        inputs: Mapping[str, mx.array],
        outputs: Mapping[str, tuple[Sequence[int], mx.Dtype]],
        **_: Any,
    ) -> list[mx.array]:
        return [mx.zeros(shape, dtype) for shape, dtype in outputs.values()]


class DryRun(Backend):
    """Makes every choice that `target` would make, and gives zeros for each kernel's outputs."""

    def __init__(self, target: Target) -> None:
        super().__init__(_NoLaunches(target.platform, target.tuning, lazy=False))
        self.ops: dict[Op, None] = {}
        """The variants that were asked for, in order."""

    def run(self, op: Op, *args: Any) -> Any:
        assert self.target is not None
        if op.unsupported():
            return op.reference(*args)
        self.ops[op] = None
        return op.kernel(self.target, *args)
