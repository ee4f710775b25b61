"""Decides, op by op, whether the kernel or the reference runs."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ..errors import Error, FallbackWarning
from . import targets
from .op import Op
from .targets import Target
from .tuning import CUDA, Tuning

BACKENDS = ("auto", "metal", "cuda", "reference")

T = TypeVar("T")


class Backend:
    """Runs ops on a target's kernels, or on their references if there is no target."""

    def __init__(self, target: Target | None = None, *, strict: bool = False) -> None:
        self.target = target
        self.strict = strict
        self.fallbacks: dict[Op, str] = {}
        """The variants that ran on their references though there is a target, and why."""

    @property
    def name(self) -> str:
        return self.target.platform if self.target else "reference"

    @property
    def tuning(self) -> Tuning:
        """The target's table. The references heed only its draft costs."""
        return self.target.tuning if self.target else CUDA

    @property
    def compiles(self) -> bool:
        """Whether decode steps may be traced once and replayed by `mx.compile`."""
        return self.target is not None and self.target.lazy

    @property
    def alterations(self) -> str:
        """A digest of anything that this backend does to activations; empty if nothing."""
        return ""

    @property
    def watched(self) -> bool:
        """Whether every layer must see every token exactly once, because someone is looking."""
        return False

    def __repr__(self) -> str:
        return f"Backend({self.name})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        return self

    def run(self, op: Op, *args: Any) -> Any:
        if self.target is not None and self._usable(self.target, op):
            return op.kernel(self.target, *args)
        return op.reference(*args)

    # The next four do nothing here. `record` and `steer` install a subclass that uses them.

    def enter(self, layer: Any, step: Any, cache: Any) -> None:
        """The ops that follow belong to `layer`."""

    def tap(self, layer: Any, sublayer: str, streams: T) -> T:
        """The streams to go on with, given those that hold the output of `attn` or `ffn`."""
        return streams

    def replaying(self) -> AbstractContextManager[None]:
        """Surrounds passes that no caller asked for, in which a trimmed cache catches up."""
        return nullcontext()

    def without_kernels(self) -> Backend:
        """A backend that does the same on the reference ops."""
        return Backend()

    def _usable(self, target: Target, op: Op) -> bool:
        if op not in target.verdicts:
            target.verdicts[op] = _fault(target, op)
        fault = target.verdicts[op]
        if fault is None:
            return True
        problem = f"The {self.name} kernel for {type(op).__name__} {fault}"
        if self.strict:
            raise Error(
                f"{problem}\nVariant: {op}\nUse backend='auto' to run that op in plain MLX, "
                "and please report the output of `dsv4 doctor`."
            )
        if not any(type(other) is type(op) for other in self.fallbacks):
            warnings.warn(
                f"{problem}\nThat op runs in plain MLX instead, which is right but slower. "
                "Please report the output of `dsv4 doctor`.",
                FallbackWarning,
                stacklevel=2,
            )
        self.fallbacks[op] = fault
        return False


def _fault(target: Target, op: Op) -> str | None:
    """Why a variant must not be used, found by running it once beside its reference."""
    if reason := op.unsupported():
        return f"does not cover this model: {reason}."
    try:
        error = op.check(target)
    except (RuntimeError, ValueError) as failure:
        return f"failed to build or run: {str(failure).strip()[:2000]}"
    if error > op.tolerance:
        return f"disagrees with its reference: error {error:.2g}, limit {op.tolerance:.2g}."
    return None


def open_backend(name: str = "auto") -> Backend:
    """The backend for one of `BACKENDS`. One that is asked for by name runs or raises."""
    if name not in BACKENDS:
        raise Error(f"There is no backend {name!r}. Choose one of {', '.join(BACKENDS)}.")
    if name == "reference":
        return Backend()
    target = targets.available()
    if name != "auto" and (target is None or target.platform != name):
        found = f"a {target.platform} GPU" if target else "the CPU"
        raise Error(
            f"backend={name!r} needs a {name} GPU, but MLX is running on {found}. "
            "Use backend='auto', or run `dsv4 doctor` to see what is installed."
        )
    return Backend(target, strict=name != "auto")
