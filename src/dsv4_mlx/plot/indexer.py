"""The indexer's top-k selection, highlighted in the text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..explore import Trace
from ..explore.catalog import name_of
from ..explore.lookup import index_in, one_layer, tokens_in, values
from ..explore.text import token_texts, tokens_text
from .canvas import ADVANCE, WINDOW, as_text, cells, drawable, new_figure, short, whole_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _FONT = 112, 10.0
_LINE = 0.22
"""The height of a line, in inches."""
_MOST_TOKENS = 900
"""A longer text is shown in excerpts."""
_AROUND = 6
"""Tokens of an excerpt on each side of a selected row."""


class _Word(NamedTuple):
    line: int
    column: int
    text: str
    position: int | None
    """None for a note that text is left out."""


def picks(
    trace: Trace, tokenizer: Any, layer: int | None = None, token: int = -1, *, batch: int = 0
) -> Figure:
    """The earlier text that the indexer picked for one token.

    It needs `attn.selected`, and shades the rows by `attn.index_scores` if the trace has them.
    """
    layer = one_layer(trace, layer, "attn.selected")
    indices, positions = tokens_in(trace, batch)
    token = index_in(len(indices), token, "token")
    index, position = int(indices[token]), int(positions[token])
    batch %= len(trace._per_token("tokens"))
    ids, ratio = trace._context(batch, index), trace.config.plan(layer).ratio
    rows, window = (position + 1) // ratio, max(position + 1 - trace.config.sliding_window, 0)
    picked = values(trace, layer, "attn.selected")[batch, index]
    picked = picked[picked >= 0]
    scored = name_of(layer, "attn.index_scores") in trace
    scores = np.ones(rows)
    if scored:
        scores = values(trace, layer, "attn.index_scores")[batch, index, :rows]

    figure = new_figure(
        f"Layer {layer}: the indexer picked {len(picked):,} of {rows:,} compressed rows "
        f"for token {position:,}",
        1,
        1,
        layout=None,
    )
    shown = _shown(position, window, picked, scores[picked] if scored else None, ratio)
    words = list(_wrap(_excerpts(tokenizer, ids, shown)))
    lines = words[-1].line + 1
    width, text_height = _COLUMNS * _FONT * ADVANCE / 72, lines * _LINE
    size = (width + 1.0, text_height + 2.35)
    figure.set_size_inches(size)
    figure.texts[0].set_y(1 - 0.1 / size[1])

    def axes(bottom: float, height: float) -> Axes:
        return figure.add_axes(
            (0.75 / size[0], bottom / size[1], width / size[0], height / size[1])
        )

    shades = _shades(picked, scores)
    _draw_scores(axes(text_height + 1.0, 0.9), scores, shades, ratio, window, position, scored)
    _draw_text(axes(0.45, text_height), words, shades, ratio, window, position)
    visible = int(shown[picked * ratio].sum())
    note = f"picked ({tokens_text(ratio)} a row{', darker scores higher' if scored else ''})"
    if visible < len(picked):
        note = f"picked ({'the best ' if scored else ''}{visible} shown)"
    _draw_legend(figure, note, trace.config.sliding_window)
    return figure


def _shown(
    position: int, window: int, picked: np.ndarray, scores: np.ndarray | None, ratio: int
) -> np.ndarray:
    """For each position, whether it is drawn: the window, then the top rows while they fit."""
    shown = np.full(position + 1, position < _MOST_TOKENS)
    shown[window:] = True
    # Without scores, a fixed shuffle spreads the excerpts over the whole text.
    order = (
        np.random.default_rng(0).permutation(len(picked)) if scores is None else np.argsort(-scores)
    )
    for row in picked[order]:
        if shown.sum() >= _MOST_TOKENS * 0.75:
            break
        shown[max(row * ratio - _AROUND, 0) : (row + 1) * ratio + _AROUND] = True
    return shown


def _excerpts(
    tokenizer: Any, ids: list[int], shown: np.ndarray
) -> Iterator[tuple[str, int | None]]:
    edges = [0, *(np.flatnonzero(np.diff(shown)) + 1).tolist(), len(shown)]
    for start, stop in pairwise(edges):
        if shown[start]:
            texts = token_texts(tokenizer, ids[start:stop])
            yield from zip(
                (short(t, _COLUMNS // 2) for t in texts), range(start, stop), strict=True
            )
        else:
            yield drawable(f" […{stop - start:,}…] "), None


def _wrap(texts: Iterator[tuple[str, int | None]]) -> Iterator[_Word]:
    """Break lines between words, or between tokens where a word is too long."""
    groups: list[list[tuple[str, int | None]]] = [[]]
    for text, position in texts:
        so_far = "".join(earlier for earlier, _ in groups[-1])
        if text[:1] == " " or so_far[-1:] in " ↵" or cells(so_far + text) > _COLUMNS // 4:
            groups.append([])
        groups[-1].append((text, position))
    line = column = 0
    for group in groups:
        if column + sum(cells(text) for text, _ in group) > _COLUMNS:
            line, column = line + 1, 0
        for text, position in group:
            yield _Word(line, column, text, position)
            column += cells(text)


def _shades(picked: np.ndarray, scores: np.ndarray) -> dict[int, Any]:
    from matplotlib import colormaps

    best = scores[picked]
    spread = np.ptp(best) if best.size else 0
    levels = (best - best.min()) / spread if spread else np.full(len(best), 0.5)
    return dict(zip(picked.tolist(), colormaps["Oranges"](0.25 + 0.35 * levels), strict=True))


def _draw_scores(
    ax: Axes,
    scores: np.ndarray,
    shades: dict[int, Any],
    ratio: int,
    window: int,
    position: int,
    scored: bool,
) -> None:
    middles, picked = (np.arange(len(scores)) + 0.5) * ratio, list(shades)
    ax.axvspan(window, position + 1, color=WINDOW, alpha=0.2, linewidth=0)
    if scored:
        ax.plot(middles, scores, color="#aaaaaa", linewidth=0.7)
        ax.scatter(middles[picked], scores[picked], 12, color="#e6550d", zorder=3, linewidths=0)
    else:
        ax.vlines(middles[picked], 0, 1, color="#e6550d", linewidth=0.8)
        ax.set_yticks([])
    ax.set_xlim(0, position + 1)
    ax.set_xlabel("position in the text (tokens)", fontsize=9)
    ax.set_ylabel("score" if scored else "picked", fontsize=9)
    ax.tick_params(labelsize=8)
    ax.spines[["top", "right"]].set_visible(False)
    whole_numbers(ax.xaxis)


def _draw_text(
    ax: Axes, words: list[_Word], shades: dict[int, Any], ratio: int, window: int, position: int
) -> None:
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    boxes, numbered = [], -1
    for line, column, text, at in words:
        colour = "#888888" if at is None else "white" if at == position else "black"
        ax.text(column, line + 0.68, text, color=colour, va="baseline", **as_text(_FONT))
        if at is None:
            continue
        if line > numbered:
            ax.text(-1, line + 0.68, str(at), color="#888888", ha="right", **as_text(7))
            numbered = line
        fill = "black" if at == position else shades.get(at // ratio)
        if fill is not None:
            boxes.append(Rectangle((column, line + 0.06), cells(text), 0.8, facecolor=fill))
        if at >= window:
            boxes.append(Rectangle((column, line + 0.86), cells(text), 0.1, facecolor=WINDOW))
    ax.add_collection(PatchCollection(boxes, match_original=True, linewidths=0, antialiased=False))
    ax.set(xlim=(0, _COLUMNS), ylim=(words[-1].line + 1, 0))
    ax.set_axis_off()


def _draw_legend(figure: Figure, picked: str, window: int) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    handles = [
        Patch(color="#fdae6b", label=picked),
        Line2D([], [], color=WINDOW, linewidth=2, label=f"window (the last {window}, always seen)"),
        Patch(color="black", label="the token that looks"),
    ]
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False, fontsize=9)
