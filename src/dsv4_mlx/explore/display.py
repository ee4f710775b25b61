"""Notebook displays. Whatever comes from a tokenizer or a checkpoint is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise
from typing import Any

from mlx.utils import tree_flatten

from ..cache import LayerCache
from ..config import Config, LayerPlan
from ..config.presets import variant_of
from ..models import Model
from ..progress import amount
from .attach import layers_of
from .catalog import EMBED, KINDS, name_of, split
from .text import token_texts, tokens_text
from .trace import Trace

_COLOURS = {0: "#56b4e9", 1: "#cc79a7", 2: "#e69f00", 4: "#e69f00", 128: "#009e73"}
"""By ratio. Each carries black text, so they suit light and dark themes alike."""
_SHOWN_TOKENS = 100
"""At each end of a long trace."""
_CELL = "text-align:left;padding:2px 10px;border-bottom:1px solid #8884"


class Html:
    def __init__(self, markup: str) -> None:
        self._markup = markup

    def _repr_html_(self) -> str:
        return self._markup


def model_html(model: Model) -> str:
    config, layers = model.config, layers_of(model)
    weights = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    kept = f" and {amount(model.streaming.nbytes)} of streamed experts" if model.streaming else ""
    per_token = {n: model.layout(layer).bytes_per_token for n, layer in layers.items()}
    rows = [
        [
            _runs(numbers),
            _reach(config, plan),
            f"{config.num_experts_per_tok} of {config.n_routed_experts}, by "
            + ("token id" if plan.hashed else "router score")
            + (", and Engram" if plan.engram else ""),
            f"{per_token[numbers[0]]:.1f} B",
        ]
        for plan, numbers in _grouped((layer.plan, n) for n, layer in layers.items()).items()
    ]
    chips = "".join(
        f'<span style="display:inline-block;min-width:1.7em;margin:1px;text-align:center;'
        f'color:#000;background:{_COLOURS[layer.plan.ratio]}">{number}</span>'
        for number, layer in layers.items()
    )
    key = " ".join(
        f'<span style="color:{_COLOURS[ratio]}">■</span> '
        + (f"{tokens_text(ratio)} a row" if ratio else "window only")
        for ratio in sorted({layer.plan.ratio for layer in layers.values()})
    )
    return _panel(
        variant_of(config),
        f"{len(layers)} layers, {config.hc_mult} streams of {config.hidden_size:,}, "
        f"{config.num_attention_heads} heads. {amount(weights)} of weights{kept}, and "
        f"{sum(per_token.values()):,.0f} bytes of cache a token. "
        f"{str(model.dtype).removeprefix('mlx.core.')} on the {model.backend.name} backend"
        f"{', steered or edited' if model.hooks.salt else ''}.",
        f'<div style="margin:6px 0">{chips}<br>{key}</div>',
        _table(["Layers", "A token attends to", "Experts", "Cache a token, each layer"], rows),
    )


def cache_html(cache: Sequence[LayerCache]) -> str:
    offsets = (cache[0].offsets if cache else []) or [0]

    def each(values: Iterable[int]) -> str:
        return " / ".join(f"{value:,}" for value in values)

    def describe(entry: LayerCache) -> tuple[str, ...]:
        layout, at = entry.layout, entry.offsets or [0]
        ratio = layout.ratio
        rows = each(n // ratio for n in at) if layout.buffers else "shared" if ratio else "-"
        live = sum(min(n, layout.window) for n in at) * layout.rows.nbytes
        live += sum(n // ratio * row.nbytes for row in layout.buffers.values() for n in at)
        for name in layout.compressors:
            ring = layout.rings[f"open_{name}"]
            live += sum(min(n, ring.needed(n)) * ring.nbytes for n in at)
        return (
            str(ratio or "-"),
            each(min(n, layout.window) for n in at),
            rows,
            rows if layout.keys else "-",
            f"{each(n % ratio for n in at)} of {ratio} tokens" if layout.compressors else "-",
            amount(live),
            amount(sum(array.nbytes for array in entry.arrays.values())),
        )

    groups = _grouped((describe(entry), n) for n, entry in enumerate(cache))
    histories = cache[0].histories if cache else ()
    summary = (
        f"{each(offsets)} tokens"
        f"{f' in {len(offsets)} sequences' if len(offsets) > 1 else ''}, "
        f"{amount(sum(entry.nbytes for entry in cache))} allocated. Of that, "
        f"{amount(sum(history.nbytes for history in histories))} is token ids and snapshots "
        "for rewinding. The table is for each layer."
    )
    if any(digest for history in histories for digest in history.read_under(0)):
        summary += " Some tokens were read under steering or an edit."
    header = ["Layers", "Ratio", "Window rows", "Compressed rows", "Index keys", "Open group"]
    rows = [[_runs(numbers), *cells] for cells, numbers in groups.items()]
    return _panel("Cache", summary, _table([*header, "In use", "Allocated"], rows))


def trace_html(trace: Trace, tokenizer: Any) -> str:
    if not trace._shapes:
        return _panel("Trace", "Empty. Call the model inside the with block.")
    shapes = trace._shapes
    groups = _grouped(((split(name)[1], shapes[name]), split(name)[0]) for name in trace)
    order = list(KINDS)
    rows = [
        [
            name_of("N", kind),
            "-" if kind == EMBED else _runs(numbers),
            str(list(shape)),
            amount(4 * math.prod(shape) * len(numbers)),
            f"{KINDS[kind].meaning}: [batch, {KINDS[kind].axes}]",
        ]
        for (kind, shape), numbers in sorted(groups.items(), key=lambda g: order.index(g[0][0]))
    ]
    tokens, positions = trace._per_token("tokens"), trace._per_token("positions")
    batch, count = tokens.shape
    where = f" in each of {batch} batch rows (the first is shown)" if batch > 1 else ""
    return _panel(
        "Trace",
        f"{tokens_text(count)}{where}, {len(trace)} names, {amount(trace.nbytes)}.",
        _token_line(tokens[0].tolist(), positions[0].tolist(), tokenizer),
        _table(["Name", "Layers", "Shape", "Size", "Holds"], rows),
    )


def _token_line(ids: list[int], positions: list[int], tokenizer: Any) -> str:
    real = [index for index, token in enumerate(ids) if token >= 0]
    hidden = len(real) - 2 * _SHOWN_TOKENS
    parts = []
    for run in [real[:_SHOWN_TOKENS], real[-_SHOWN_TOKENS:]] if hidden > 0 else [real]:
        tokens = [ids[index] for index in run]
        texts = [f" {n} " for n in tokens] if tokenizer is None else token_texts(tokenizer, tokens)
        # In <code>, Jupyter's MathJax leaves dollar signs and backslashes alone.
        parts.append(
            "".join(
                f'<code title="token {index}, position {positions[index]}, id {ids[index]}" '
                f'style="white-space:pre;display:inline-block;padding:0;color:inherit;'
                f'background:#888{"4" if index % 2 else "1"}">{escape(text)}</code>'
                for index, text in zip(run, texts, strict=True)
            )
        )
    return f'<div style="margin:6px 0">{f" <i>… {hidden:,} more …</i> ".join(parts)}</div>'


def _reach(config: Config, plan: LayerPlan) -> str:
    window = f"the last {config.sliding_window} tokens"
    if plan.sparse:
        shared = "" if plan.compresses else ": a lower layer's rows"
        shared += "" if plan.indexed else " and picks"
        return f"{window}, and {config.index_topk} picked rows of {tokens_text(plan.ratio)}{shared}"
    return f"{window}, and all rows of {plan.ratio} tokens" if plan.ratio else window


def _grouped(pairs: Iterable[tuple[Any, int]]) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for key, number in pairs:
        groups.setdefault(key, []).append(number)
    return groups


def _runs(numbers: list[int]) -> str:
    """Evenly spaced numbers as `2, 4, … 42`."""
    steps = {b - a for a, b in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1:
        return f"{numbers[0]}, {numbers[1]}, … {numbers[-1]}"
    return ", ".join(map(str, numbers))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        inner = "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<table style="border-collapse:collapse">{line("th", header)}{body}</table>'


def _panel(title: str, summary: str, *markup: str) -> str:
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<div><b>{escape(title)}</b>: {escape(summary)}</div>{''.join(markup)}</div>"
    )
