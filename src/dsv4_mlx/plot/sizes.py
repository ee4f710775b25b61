"""Cache size against context."""

from __future__ import annotations

from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from ..cache.layout import Layout, SharedLayout
from ..config import Config
from ..config.presets import FLASH, PRO, V41
from ..explore.attach import layers_of
from ..models import Model
from ..progress import amount
from .canvas import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONTEXTS = {
    "1K": 1 << 10,
    "4K": 1 << 12,
    "16K": 1 << 14,
    "64K": 1 << 16,
    "256K": 1 << 18,
    "1M": 1 << 20,
}


def cache_size(model: Model | None = None) -> Figure:
    """The part of one sequence's cache that grows, for Flash, Pro, V4.1 and, if given, `model`."""
    flash = _layouts(FLASH)
    curves = [
        (
            "V4 Flash if every layer kept a row a token",
            sum(x.rows.nbytes for x in flash),
            "#999999",
            ":",
        ),
        ("V4 Pro", _growth(_layouts(PRO)), "#d55e00", "-"),
        ("V4 Flash", _growth(flash), "#0072b2", "-"),
        ("V4.1 Flash", _growth(_layouts(V41, SharedLayout)), "#009e73", "-"),
    ]
    if model is not None:
        own = _growth([model.layout(layer) for layer in layers_of(model).values()])
        curves.append(("this model", own, "black", "-."))
    figure = new_figure("Cache size against context", 10, 5)
    ax, contexts = figure.subplots(), np.array(list(_CONTEXTS.values()))
    for name, rate, colour, style in curves:
        label = f"{name}: {rate:,.0f} B a token, {amount(rate * contexts[-1])} at 1M"
        ax.loglog(contexts, rate * contexts / 1e6, color=colour, linestyle=style, label=label)
    ax.set_xticks(contexts, list(_CONTEXTS))
    ax.minorticks_off()
    ax.yaxis.set_major_formatter(lambda value, _: amount(value * 1e6).replace(".0", ""))
    ax.set(xlabel="context (tokens)", ylabel="compressed rows and index keys")
    ax.set_title("windows, open groups and rewind snapshots are not counted", fontsize=9)
    ax.grid(alpha=0.3)
    figure.legend(fontsize=9, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _layouts(config: Config, kind: type[Layout] = Layout) -> list[Layout]:
    return [kind.of(config, plan, mx.bfloat16, round_trips=True) for plan in config.plans]


def _growth(layouts: list[Layout]) -> float:
    return sum(layout.bytes_per_token for layout in layouts)
