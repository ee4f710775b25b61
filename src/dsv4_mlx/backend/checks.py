"""The check that each kernel variant passes before its first use, and the record of it on disk."""

from __future__ import annotations

import contextlib
import json
import platform
import re
from hashlib import sha256
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from . import sources
from .op import CHECK_SIZE, Op
from .targets import Target

_VERSION = 1
_BUILD_FAILURE = re.compile(
    r"Unable to build metal library|Unable to load (function|kernel)|maximum allowed threads"
    r"|Failed to compile kernel|Failed to load compiled|There is no kernel named|does not compile"
)
"""How MLX words the errors that are a kernel's own, on Metal and on CUDA. Any other, such as a
timeout or a lack of memory, says nothing about the kernel."""


def fault_of(target: Target, op: Op) -> str | None:
    """Why a variant must not be used, or None if it agrees with its reference.

    An error that is not the kernel's own is raised, and leaves no verdict.
    """
    if op not in target.verdicts:
        if reason := op.unsupported():
            target.verdicts[op] = f"does not cover this model: {reason}."
        elif repr(op) in _passed_before(target):
            target.verdicts[op] = None
        elif (fault := _check(target, op)) is None:
            target.verdicts[op] = None
            _remember(target, op)
        else:
            target.verdicts[op] = fault
    return target.verdicts[op]


def build(target: Target, op: Op) -> None:
    """Check a variant now, and have its kernels compiled even if it passed in an earlier run."""
    if fault_of(target, op) is None and op not in target.launched:
        _evaluate(op.kernel(target, *op.example(CHECK_SIZE)))
        target.launched.add(op)


def _check(target: Target, op: Op) -> str | None:
    # The GPU reports a failure at some later wait. Earlier work must not be blamed on this kernel.
    mx.synchronize()
    # A launch that the GPU dropped leaves wrong numbers, so a variant must disagree twice.
    for _ in range(2):
        args = op.example(CHECK_SIZE)
        want = _evaluate(op.reference(*args))
        try:
            got = _evaluate(op.kernel(target, *args))
        except (RuntimeError, ValueError) as failure:
            if not _BUILD_FAILURE.search(str(failure)):
                raise
            return f"failed to build: {str(failure).strip()[:2000]}"
        mx.synchronize()
        if (error := op.error(got, want)) <= op.tolerance:
            target.launched.add(op)
            return None
    return f"disagrees with its reference: error {error:.2g}, limit {op.tolerance:.2g}."


def _evaluate(result: object) -> object:
    mx.eval([leaf for _, leaf in tree_flatten([result]) if isinstance(leaf, mx.array)])
    return result


def _passed_before(target: Target) -> set[str]:
    """Only passes are kept, so that a failure is looked at afresh in each process."""
    if not target.remembers:
        return set()
    try:
        record = json.loads(_path(target).read_bytes())
        return set(record["passed"]) if record["version"] == _VERSION else set()
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def _remember(target: Target, op: Op) -> None:
    if not target.remembers:
        return
    record = {"version": _VERSION, "passed": [*_passed_before(target), repr(op)]}
    with contextlib.suppress(OSError):
        sources.write_whole(_path(target), json.dumps(record))


def _path(target: Target) -> Path:
    """A file for each chip, operating system, MLX version, table and state of our sources."""
    device = mx.device_info()
    chip = device.get("device_name"), device.get("architecture")
    system = platform.system(), platform.release(), platform.version()
    mlx = mx.__version__  # type: ignore[attr-defined]
    key = chip, system, mlx, target.platform, target.tuning, sources.digest()
    name = sha256(repr(key).encode()).hexdigest()[:24]
    return sources.cache_folder() / "checks" / f"{name}.json"
