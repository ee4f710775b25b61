"""Progress on stderr. Work that is over in a moment shows none."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm


def bar(title: str, total: int, unit: str) -> tqdm[Any]:
    # A log file keeps every redraw, so it gets few. A notebook redraws in place, as a terminal does.
    notebook = type(sys.stderr).__module__.startswith("ipykernel")
    interval = 0.2 if notebook or (sys.stderr is not None and sys.stderr.isatty()) else 10
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=1, mininterval=interval)


def byte_bar(title: str, total: int) -> tqdm[Any]:
    return bar(title, total, "B")


def amount(nbytes: float) -> str:
    """A size in decimal units, as the hub and the Finder give them."""
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
