"""The heat map of a patching sweep."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import Error
from ..explore import Sweep
from ..explore.catalog import split
from ..explore.text import token_texts
from .canvas import as_text, label_layers, new_figure, short

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS = 48


def patching(sweep: Sweep, tokenizer: Any) -> Figure:
    """How much of the source's metric each patch recovers. It takes `explore.patching_sweep`'s."""
    if not isinstance(sweep, Sweep) or not sweep.positions:
        raise Error(
            "This needs what dsv4_mlx.explore.patching_sweep returns, for at least one position."
        )
    recovered, texts = np.array(sweep.recovered), token_texts(tokenizer, sweep.tokens)
    layers, kinds = zip(*map(split, sweep.names), strict=True)
    what = kinds[0] if len(set(kinds)) == 1 else "one value"
    figure = new_figure(f"Patching {what} at one position", 10, 2.6 + 0.2 * max(len(layers), 8))
    ax = figure.subplots()
    ax.set_title(
        f"the metric is {sweep.unpatched:.3g} unpatched, and {sweep.source:.3g} for the source",
        fontsize=9,
    )
    most = max(1.0, float(np.abs(np.nan_to_num(recovered)).max()))
    drawn = ax.imshow(recovered, "RdBu", vmin=-most, vmax=most, aspect="auto", origin="lower")
    columns = range(0, len(sweep.positions), -(-len(sweep.positions) // _MOST_LABELS))
    labels = [f"{short(texts[sweep.positions[n]], 12)} {sweep.positions[n]}" for n in columns]
    ax.set_xticks(columns, labels, rotation=90, **as_text(8))
    ax.set_xlabel("token of the patched prompt, and its position")
    if len(set(kinds)) == 1 and min(layers) >= 0:
        label_layers(ax.yaxis, list(layers))
    else:
        ax.set_yticks(range(len(layers)), sweep.names, fontsize=8)
        ax.set_ylabel("name")
    figure.colorbar(drawn, label="recovered (1: all)")
    return figure
