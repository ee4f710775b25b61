"""The table that `dsv4 tune` saves for this chip, which later processes use."""

from __future__ import annotations

import json
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import mlx.core as mx

from ..errors import Error
from . import sources
from .tuning import CANDIDATES, VARIABLE, Tuning, table_for

_VERSION = 1


def table_in_force(platform: str) -> Tuning:
    """The table that the environment names; or else the saved one; or else the platform's."""
    table = table_for(platform)
    if os.environ.get(VARIABLE):
        return table
    try:
        return replace(table, **_choices(json.loads(path().read_bytes())))
    except (FileNotFoundError, NotADirectoryError):
        return table
    except _Stale as stale:
        reason = str(stale)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        reason = "is damaged or cannot be read"
    warnings.warn(
        f"The tuning in {path()} {reason}, so the built-in table is used. "
        "Run `dsv4 tune` to replace it, or `dsv4 tune --reset` to remove it.",
        RuntimeWarning,
        stacklevel=1,
    )
    return table


def save(table: Tuning) -> None:
    choices = {field: getattr(table, field) for field in CANDIDATES}
    record = {"version": _VERSION, **_timed_with(), "choices": choices}
    sources.write_whole(path(), json.dumps(record, indent=2) + "\n")


def remove() -> None:
    try:
        path().unlink()
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise Error(
            f"Cannot remove {path()}: {error.strerror}. "
            f"Delete it yourself, or set {VARIABLE} to use a built-in table."
        ) from None


def require_writable() -> None:
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path().parent).close()
    except OSError as error:
        raise Error(
            f"Cannot save a table in {path().parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write to, here and in later runs."
        ) from None


def path() -> Path:
    device = mx.device_info()
    chip = f"{device.get('device_name')} {device.get('architecture')}".lower()
    return sources.cache_folder() / "tuning" / f"{'-'.join(re.findall('[a-z0-9]+', chip))}.json"


class _Stale(Exception):
    pass


def _timed_with() -> dict[str, str]:
    return {"mlx": mx.__version__, "kernels": sources.digest()}  # type: ignore[attr-defined]


def _choices(record: Any) -> dict[str, Any]:
    now = _timed_with()
    if record["version"] != _VERSION or record["kernels"] != now["kernels"]:
        raise _Stale("was timed with another version of dsv4-mlx")
    if record["mlx"] != now["mlx"]:
        raise _Stale("was timed with another version of MLX")
    # A field that it does not name keeps its built-in value.
    if not (choices := dict(record["choices"])):
        raise ValueError("it has no choices")
    # Only values that the tuner could have chosen, since no kernel is known to work with others.
    return {
        field: {json.dumps(value): value for value in CANDIDATES[field]}[json.dumps(choice)]
        for field, choice in choices.items()
    }
