"""What an op provides: a reference, a kernel, and inputs on which to compare the two."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from .targets import Target


class Size(NamedTuple):
    """How large an example should be. An op adjusts what its variant fixes."""

    batch: int
    tokens: int
    context: int
    """Tokens already in the cache."""
    rows: int = 37
    """Rows of a weight matrix."""


CHECK_SIZE = Size(batch=2, tokens=11, context=381)
"""Small, ragged, and across the edge of a group of either ratio."""


class Op(ABC):
    """One variant of an op. Subclasses are frozen dataclasses of all that shapes the kernel."""

    @abstractmethod
    def reference(self, *args: Any) -> Any:
        """The op in plain MLX. This is its specification."""

    @abstractmethod
    def kernel(self, target: Target, *args: Any) -> Any:
        """The same result from our kernels."""

    @abstractmethod
    def example(self, size: Size) -> tuple[Any, ...]:
        """Seeded random arguments for both."""

    def unsupported(self) -> str | None:
        """Why the kernel cannot serve this variant, if it cannot."""
        return None

    def observe(self, result: Any) -> list[mx.array]:
        """A result as arrays of numbers that can be compared."""
        return list(result) if isinstance(result, tuple | list) else [result]

    @property
    def tolerance(self) -> float:
        """The largest relative error of a sound kernel: a few bfloat16 roundings."""
        return 1e-2

    def error(self, got: Any, want: Any) -> float:
        """The worst `norm(got - want) / norm(want)` among the outputs; infinite for a NaN."""
        worst = 0.0
        for a, b in zip(self.observe(got), self.observe(want), strict=True):
            if a.shape != b.shape or a.dtype != b.dtype:
                return math.inf
            if a.size:
                a, b = a.astype(mx.float32), b.astype(mx.float32)
                ratio = mx.square(a - b).sum() / mx.maximum(mx.square(b).sum(), 1e-30)
                error = math.sqrt(float(ratio))
                worst = max(worst, math.inf if math.isnan(error) else error)
        return worst

    def check(self, target: Target, size: Size = CHECK_SIZE) -> float:
        """The kernel's error on an example. Raises what the compiler or the GPU raises."""
        args = self.example(size)
        return self.error(self.kernel(target, *args), self.reference(*args))


Run = Callable[..., Any]
"""Takes an op and its arguments, as `Backend.run` does."""


class Fusion(Op):
    """Several ops in fewer launches. If its kernel fails its check, they run one by one."""

    @abstractmethod
    def apart(self, run: Run, *args: Any) -> Any:
        """The result, from running each of the ops."""

    def reference(self, *args: Any) -> Any:
        return self.apart(lambda op, *its: op.reference(*its), *args)
