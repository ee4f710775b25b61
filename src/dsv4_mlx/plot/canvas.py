"""What all figures share. matplotlib is imported only when one is drawn."""

from __future__ import annotations

import unicodedata
from functools import cache
from typing import TYPE_CHECKING, Any

from ..errors import Error
from ..explore.text import escaped

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

WINDOW, COMPRESSED, SINK = "#56b4e9", "#e69f00", "#999999"

_MONOSPACE = "DejaVu Sans Mono"
"""It comes with matplotlib."""
_FALLBACKS = ("PingFang SC", "Hiragino Sans GB", "Arial Unicode MS", "Noto Sans CJK SC")
ADVANCE = 0.602
"""The width of a monospace character, over the font's size."""


def new_figure(
    title: str, width: float, height: float, layout: str | None = "constrained"
) -> Figure:
    try:
        from .figure import NotebookFigure
    except ModuleNotFoundError as error:
        raise Error(f'Plotting needs {error.name}. Run: pip install "dsv4-mlx[plot]"') from None
    figure = NotebookFigure(figsize=(width, height), dpi=100, facecolor="white")
    figure.set_layout_engine(layout or "none")  # type: ignore[arg-type]
    figure.suptitle(title, fontsize=12, fontweight="bold")
    return figure


def whole_numbers(axis: Axis, most: int = 12) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))


def label_layers(axis: Axis, layers: list[int]) -> None:
    """For an axis on which the layers stand at 0, 1, 2..."""
    step = -(-len(layers) // 22)
    axis.set_ticks(range(0, len(layers), step), [str(n) for n in layers[::step]])
    axis.set_label_text("layer")


def as_text(size: float) -> dict[str, Any]:
    """Settings under which a token is drawn as it is spelled, and never parsed as mathtext."""
    return {"family": list(_fonts()), "fontsize": size, "parse_math": False, "usetex": False}


def drawable(text: str) -> str:
    """Replace characters that no font has with a plain form or an escape, to avoid empty boxes."""

    def known(characters: str) -> bool:
        return all(any(ord(c) in codes for codes in _fonts().values()) for c in characters)

    forms = ((c, unicodedata.normalize("NFKC", c), escaped(c)) for c in text)
    return "".join(next(filter(known, options), options[-1]) for options in forms)


def cells(text: str) -> int:
    """How many monospace columns it takes."""
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def short(text: str, most: int) -> str:
    text = drawable(text)
    if cells(text) <= most:
        return text
    while cells(text) >= most:
        text = text[:-1]
    return text + "…"


@cache
def _fonts() -> dict[str, frozenset[int]]:
    """The characters of each font that is installed."""
    from matplotlib import font_manager

    installed = set(font_manager.get_font_names())
    return {
        name: frozenset(font_manager.get_font(font_manager.findfont(name)).get_charmap())
        for name in (_MONOSPACE, *(name for name in _FALLBACKS if name in installed))
    }
