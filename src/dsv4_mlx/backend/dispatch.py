"""Decides, op by op, whether the kernel or the reference runs."""

from __future__ import annotations

import warnings
from typing import Any

from ..errors import Error, FallbackWarning
from . import checks, targets
from .op import Fusion, Op
from .targets import Target
from .tuning import CUDA, Tuning

BACKENDS = ("auto", "metal", "cuda", "reference")


class Backend:
    """Runs ops on a target's kernels, or on their references if there is no target."""

    def __init__(self, target: Target | None = None, *, strict: bool = False) -> None:
        self.target = target
        self.strict = strict
        self.fallbacks: dict[Op, str] = {}
        """The variants whose kernels did not run though there is a target, and why."""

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

    def __repr__(self) -> str:
        return f"Backend({self.name})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Backend:
        return self

    def run(self, op: Op, *args: Any) -> Any:
        if self.target is not None and self._usable(self.target, op):
            return op.kernel(self.target, *args)
        return op.apart(self.run, *args) if isinstance(op, Fusion) else op.reference(*args)

    def without_kernels(self) -> Backend:
        """A backend that does the same on the reference ops."""
        return Backend()

    def _usable(self, target: Target, op: Op) -> bool:
        if (fault := checks.fault_of(target, op)) is None:
            return True
        problem = f"The {self.name} kernel for {type(op).__name__} {fault}"
        instead = "as separate launches" if isinstance(op, Fusion) else "in plain MLX"
        if self.strict:
            raise Error(
                f"{problem}\nVariant: {op}\nUse backend='auto' to run that op {instead}, "
                "and please report the output of `dsv4 doctor`."
            )
        if not any(type(other) is type(op) for other in self.fallbacks):
            warnings.warn(
                f"{problem}\nThat op runs {instead} instead, which is right but slower. "
                "Please report the output of `dsv4 doctor`.",
                FallbackWarning,
                stacklevel=2,
            )
        self.fallbacks[op] = fault
        return False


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
