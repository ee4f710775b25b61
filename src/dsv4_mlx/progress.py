"""Progress on stderr. Work that is over in a moment shows none."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm


def bar(title: str, total: int, unit: str) -> tqdm[Any]:
    # A log file keeps every redraw, so it gets few. Notebooks redraw in place, as terminals do.
    notebook = type(sys.stderr).__module__.startswith("ipykernel")
    interval = 0.2 if notebook or (sys.stderr is not None and sys.stderr.isatty()) else 10
    scaled = unit == "B"
    return tqdm(
        desc=title, total=total, unit=unit, unit_scale=scaled, delay=1, mininterval=interval
    )


def byte_bar(title: str, total: int) -> tqdm[Any]:
    return bar(title, total, "B")


def amount(nbytes: float) -> str:
    """A size in decimal units, as the hub and the Finder give them."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def say(text: str) -> None:
    """A line of progress, which leaves any bar whole."""
    tqdm.write(text, file=sys.stderr)
