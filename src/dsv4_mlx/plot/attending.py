"""Figures of attention weights, and of the compressor's pooling weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..explore import Trace
from ..explore.lookup import index_in, layers_with, one_layer, real_values, tokens_in, values
from ..explore.text import token_texts, tokens_text
from .canvas import (
    COMPRESSED,
    SINK,
    WINDOW,
    as_text,
    label_layers,
    new_figure,
    short,
    whole_numbers,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PIXELS = 300
"""An image has at most this many cells a side. More would be dropped unevenly when drawn."""
_FAINTEST = 1e-3


def attention_shares(trace: Trace) -> Figure:
    """Each layer's attention, split into window, compressed rows and sink. Needs `attn.shares`."""
    layers = layers_with(trace, "attn.shares")
    each = real_values(trace, layers, "attn.shares")
    shares = np.array([share.mean(axis=(0, 1)) for share in each])
    figure = new_figure(f"Where attention went: mean over heads and {len(each[0]):,} tokens", 10, 4)
    ax, x = figure.subplots(), np.arange(len(layers))
    sparse = np.array([trace.config.plan(layer).sparse for layer in layers])
    parts = [
        ("window", WINDOW, shares[:, 0]),
        ("compressed rows, picked", COMPRESSED, shares[:, 1] * sparse),
        ("compressed rows, all", "#009e73", shares[:, 1] * ~sparse),
        ("sink (nothing)", SINK, shares[:, 2]),
    ]
    bottom = np.zeros(len(layers))
    for label, colour, share in parts:
        if share.any():
            ax.bar(x, share, bottom=bottom, color=colour, label=label)
        bottom = bottom + share
    ax.set(ylabel="share of attention", ylim=(0, 1), xlim=(-0.6, len(layers) - 0.4))
    label_layers(ax.xaxis, layers)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def attention(
    trace: Trace, layer: int | None = None, head: int | None = None, *, batch: int = 0
) -> Figure:
    """One layer's attention weights for every token: of one head, or the mean of all.

    It needs `attn.weights.*`, and `attn.selected` in a layer with top-k sparse attention.
    """
    kinds = [f"attn.weights.{part}" for part in ("window", "compressed", "sink")]
    layer = one_layer(trace, layer, *kinds, "attn.selected")
    plan, (indices, positions) = trace.config.plan(layer), tokens_in(trace, batch)

    def weights(part: str) -> np.ndarray:
        every = values(trace, layer, f"attn.weights.{part}")[batch]
        if head is None:
            return every.mean(axis=1)[indices]
        return every[indices, index_in(every.shape[1], head, "head")]

    window, count = weights("window"), len(indices)
    panels = [("Window", "tokens back", _binned(window), (window.shape[1] - 0.5, -0.5))]
    if plan.ratio and (rows := (positions.max() + 1) // plan.ratio):
        seen = weights("compressed")
        numbers = np.arange(seen.shape[1])[None]
        if plan.sparse:
            numbers = values(trace, layer, "attn.selected")[batch, indices]
        image = _binned(seen, numbers, rows)
        which = "picked" if plan.sparse else "all"
        title = f"Compressed rows ({which}, {tokens_text(plan.ratio)} each)"
        panels.insert(0, (title, "position attended to", image, (0, rows * plan.ratio)))

    whose = "mean over heads" if head is None else f"head {head}"
    figure = new_figure(f"Attention in layer {layer}, {whose}", 10, 5)
    axes = figure.subplots(
        1, len(panels) + 1, sharey=True, width_ratios=[5, 3, 1][-len(panels) - 1 :]
    )
    in_order = (np.diff(positions) == 1).all()
    first = int(positions[0]) if in_order else 0
    for ax, (title, label, image, span) in zip(axes, panels, strict=False):
        extent = (*span, first + count - 0.5, first - 0.5)
        drawn = ax.imshow(
            np.ma.masked_equal(image, 0),
            cmap="YlGnBu",
            norm="log",
            vmin=_FAINTEST,
            vmax=1,
            aspect="auto",
            extent=extent,
            interpolation="nearest",
        )
        ax.set(title=title, xlabel=label)
        whole_numbers(ax.xaxis, 6)
    sink = _binned(weights("sink")[:, None])[:, 0]
    axes[-1].stairs(
        sink,
        np.linspace(first - 0.5, first + count - 0.5, len(sink) + 1),
        orientation="horizontal",
        fill=True,
        color=SINK,
    )
    axes[-1].set(title="Sink", xlabel="weight", xlim=(0, None))
    axes[0].set_ylabel("position that attends" if in_order else "token, in the order read")
    whole_numbers(axes[0].yaxis)
    figure.colorbar(drawn, ax=axes, label="weight in a cell (white: not seen)", extend="min")
    return figure


def pooling(
    trace: Trace, tokenizer: Any, layer: int | None = None, row: int = -1, *, batch: int = 0
) -> Figure:
    """Each token's pooling weight in each channel of one compressed row. Needs `attn.pooling`.

    `row` counts the rows that were completed while recording.
    """
    layer = one_layer(trace, layer, "attn.pooling")
    ratio, (indices, positions) = trace.config.plan(layer).ratio, tokens_in(trace, batch)
    closing = indices[(positions + 1) % ratio == 0]
    row = index_in(len(closing), row, f"completed row of {ratio} tokens numbered")
    ids = trace._context(batch % len(trace._per_token("tokens")), int(closing[row]))
    weights = values(trace, layer, "attn.pooling")[batch, row][-len(ids) :]
    span, start = len(weights), len(ids) - len(weights)
    texts, means = token_texts(tokenizer, ids[start:]), weights.mean(axis=1)

    figure = new_figure(
        f"Layer {layer}: how tokens {start:,} to {len(ids) - 1:,} were pooled into row "
        f"{len(ids) // ratio - 1:,}",
        10,
        3.6 if span <= 16 else 7,
    )
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[5, 1])
    # The colour scale ends at four times the uniform weight, so one spike does not hide the rest.
    most = min(4 / span, 1)
    drawn = left.imshow(weights, "Oranges", vmin=0, vmax=most, aspect="auto", interpolation="none")
    right.barh(np.arange(span), means, color=COMPRESSED)
    right.set(xlabel="mean weight")
    left.set(xlabel="channel (each column sums to 1)")
    left.set_ylabel("token" if span <= 16 else "token (the heaviest are named)")
    named: list[int] = []
    for entry in np.argsort(-means).tolist():
        if all(abs(entry - other) >= span / 40 for other in named):
            named.append(entry)
    left.set_yticks(named, [f"{short(texts[n], 16)} {start + n}" for n in named], **as_text(9))
    if span > ratio:
        left.axhline(span - ratio - 0.5, color="black", linewidth=1)
        left.set_title("above the line: the group before, which overlaps into this row", fontsize=9)
    figure.colorbar(drawn, ax=[left, right], label="weight", extend="max" if most < 1 else None)
    return figure


def _binned(weights: np.ndarray, columns: np.ndarray | None = None, count: int = 0) -> np.ndarray:
    """`[tokens, n]` as an image: summed over neighbouring columns and averaged over tokens."""
    if columns is None:
        columns, count = np.arange(weights.shape[1])[None], weights.shape[1]
    # Every cell covers the same number of tokens and columns, or the image would be striped.
    tall, wide = -(-len(weights) // _PIXELS), -(-count // _PIXELS)
    lines, width = np.arange(len(weights)) // tall, -(-count // wide)
    # Columns that do not exist have no weight, so it does not matter where they land.
    cells = lines[:, None] * width + np.clip(columns, 0, count - 1) // wide
    sums = np.bincount(cells.ravel(), weights.ravel(), (lines[-1] + 1) * width)
    return sums.reshape(-1, width) / np.bincount(lines)[:, None]
