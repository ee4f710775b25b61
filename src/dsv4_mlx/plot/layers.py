"""Figures that run over all the layers: experts, streams and the logit lens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np

from .. import explore
from ..explore import Trace
from ..explore.lens import lens_layers
from ..explore.lookup import index_in, layers_with, real_values, tokens_in
from ..explore.text import token_texts
from ..models import Model
from .canvas import as_text, label_layers, new_figure, short, whole_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LENS_TOKENS = 10


def expert_load(trace: Trace) -> Figure:
    """How often each expert of each layer was chosen. Needs `ffn.experts`."""
    layers = layers_with(trace, "ffn.experts")
    experts, each = trace.config.n_routed_experts, real_values(trace, layers, "ffn.experts")
    load = np.array([np.bincount(e.ravel(), minlength=experts) * experts / e.size for e in each])
    figure = new_figure(f"Expert load over {len(each[0]):,} tokens", 10, 2.6 + len(layers) / 12)
    ax = figure.subplots()
    drawn = ax.imshow(
        np.log2(np.clip(load, 1 / 8, 8)),
        cmap="RdBu_r",
        vmin=-3,
        vmax=3,
        aspect="auto",
        interpolation="nearest",
    )
    ax.set_xlabel("expert")
    whole_numbers(ax.xaxis, 16)
    label_layers(ax.yaxis, layers)
    if 0 < (hashed := sum(trace.config.plan(layer).hashed for layer in layers)) < len(layers):
        ax.axhline(hashed - 0.5, color="black", linewidth=1)
        ax.set_title("above the line the token id chooses, and below it the router", fontsize=9)
    bar = figure.colorbar(drawn, label="times an even share", extend="both")
    bar.set_ticks(range(-3, 4), labels=["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    return figure


def stream_mixing(trace: Trace) -> Figure:
    """How the residual streams feed each other, on average. Needs `*.mix` and `*.write`."""
    layers = layers_with(trace, "attn.mix", "ffn.mix", "attn.write", "ffn.write")
    count, tokens = trace.config.hc_mult, int((trace._per_token("positions") >= 0).sum())
    figure = new_figure(
        f"Mixing of the {count} residual streams: mean over {tokens:,} tokens", 10, 6
    )
    axes = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[count, 1])
    parts = [("mix", "Blues", 1, "share of the stream"), ("write", "Oranges", 2, "gain")]
    for line, (part, colours, most, label) in zip(axes, parts, strict=True):
        for ax, sublayer in zip(line, ("attn", "ffn"), strict=True):
            means = [
                v.mean(axis=0).ravel() for v in real_values(trace, layers, f"{sublayer}.{part}")
            ]
            drawn = ax.imshow(
                np.transpose(means),
                colours,
                vmin=0,
                vmax=most,
                aspect="auto",
                interpolation="nearest",
            )
        figure.colorbar(drawn, ax=line, label=label, aspect=20 if part == "mix" else 5)
    for top, bottom, title in zip(*axes, ("Around attention", "Around the experts"), strict=True):
        top.set_title(title)
        for edge in range(count, count * count, count):
            top.axhline(edge - 0.5, color="black", linewidth=0.5)
        label_layers(bottom.xaxis, layers)
        bottom.tick_params(axis="x", labelsize=8)
    pairs = [f"{source} → {to}" for source in range(count) for to in range(count)]
    axes[0, 0].set_yticks(range(count * count), pairs)
    axes[0, 0].set_ylabel("from stream → to stream")
    axes[1, 0].set_yticks(range(count), [f"→ {to}" for to in range(count)])
    axes[1, 0].set_ylabel("output")
    return figure


def logit_lens(
    trace: Trace, model: Model, tokenizer: Any, token: int = -1, *, batch: int = 0
) -> Figure:
    """What the model would predict if it stopped after each layer. Needs `streams`.

    It shows ten tokens, ending with `token`. For V4.1 it also needs `ffn.read`.
    """
    layers = lens_layers(trace, model)
    indices, positions = tokens_in(trace, batch)
    stop = index_in(len(indices), token, "token") + 1
    span = slice(max(stop - _LENS_TOKENS, 0), stop)
    indices, positions = indices[span], positions[span]
    every = mx.softmax(explore.logit_lens(trace, model, indices.tolist())[:, batch], axis=-1)
    best, probs = np.array(every.argmax(axis=-1)), np.array(every.max(axis=-1))

    figure = new_figure(
        "Logit lens: the likeliest next token after each layer",
        10,
        1.9 + 0.22 * max(len(layers), 8),
    )
    ax = figure.subplots()
    drawn = ax.imshow(probs, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for (y, x), guess in np.ndenumerate(best):
        text = short(token_texts(tokenizer, [guess])[0], 11)
        colour = "white" if probs[y, x] > 0.6 else "black"
        ax.text(x, y, text, ha="center", va="center", color=colour, **as_text(8))
    texts = token_texts(tokenizer, trace._per_token("tokens")[batch, indices].tolist())
    labels = [f"{short(text, 11)}\n{at}" for text, at in zip(texts, positions, strict=True)]
    ax.set_xticks(range(len(labels)), labels, **as_text(8))
    ax.set_xlabel("token read, and its position")
    label_layers(ax.yaxis, layers)
    figure.colorbar(drawn, label="probability", aspect=30)
    return figure
