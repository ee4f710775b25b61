"""The names of the values that can be recorded."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..config import LayerPlan
from ..errors import Error
from ..models import Model
from .attach import layers_of


class Kind(NamedTuple):
    axes: str
    """Those after the batch."""
    meaning: str
    needs: str = ""
    """An attribute of `LayerPlan` that is true in the layers that have this value."""
    fill: float = 0
    """What stands where there is no value."""

    def occurs_in(self, plan: LayerPlan) -> bool:
        return not self.needs or bool(getattr(plan, self.needs))


KINDS = {
    "attn.selected": Kind("tokens, k", "compressed rows that the indexer picked", "sparse", -1),
    "attn.index_scores": Kind("tokens, rows", "the indexer's scores", "indexed", -math.inf),
    "attn.weights.window": Kind("tokens, heads, window", "attention to the latest tokens"),
    "attn.weights.compressed": Kind(
        "tokens, heads, k or rows", "attention to compressed rows", "ratio"
    ),
    "attn.weights.sink": Kind("tokens, heads", "attention to nothing"),
    "attn.shares": Kind("tokens, heads, 3", "attention summed: window, compressed, sink"),
    "attn.pooling": Kind("rows, span, channels", "each token's weight in a row", "pools"),
    "attn.index_pooling": Kind(
        "rows, span, channels", "each token's weight in an index key", "overlaps"
    ),
    "attn.output": Kind("tokens, hidden", "the output of attention"),
    "attn.mix": Kind("tokens, from, to", "how the streams mix around attention"),
    "attn.write": Kind("tokens, streams", "how much of that output each stream gets"),
    "ffn.experts": Kind("tokens, used", "the chosen experts", fill=-1),
    "ffn.expert_weights": Kind("tokens, used", "the weights of the chosen experts"),
    "ffn.output": Kind("tokens, hidden", "the output of the experts"),
    "ffn.mix": Kind("tokens, from, to", "how the streams mix around the experts"),
    "ffn.write": Kind("tokens, streams", "how much of that output each stream gets"),
    "ffn.read": Kind("tokens, streams", "how much of each stream is read next", "lagged"),
    "engram.gates": Kind("tokens, streams", "how much each stream takes from Engram", "engram"),
    "streams": Kind("tokens, streams, hidden", "the residual streams after the layer"),
}


def name_of(layer: int | str, kind: str) -> str:
    return f"layers.{layer}.{kind}"


def split(name: str) -> tuple[int, str]:
    """The layer and the kind."""
    _, layer, kind = name.split(".", 2)
    return int(layer), kind


def names(model: Model, *patterns: str) -> list[str]:
    """The names that `record` can keep for this model: all, or those that match any pattern."""
    known = [
        name_of(number, name)
        for number, layer in layers_of(model).items()
        for name, kind in KINDS.items()
        if kind.occurs_in(layer.plan)
    ]
    matched: set[str] = set()
    for pattern in patterns or ["*"]:
        if not isinstance(pattern, str):
            raise Error(
                f"A pattern is a string, not {pattern!r:.80}. Pass each as its own argument: "
                'record(model, "layers.*.attn.selected", "layers.0.streams").'
            )
        found = [name for name in known if fnmatchcase(name, pattern)]
        if not found:
            raise Error(
                f"Nothing in this model matches {pattern!r}. Did you mean "
                f"{suggestions(pattern, known)}? dsv4_mlx.explore.names(model) lists every name."
            )
        matched.update(found)
    return [name for name in known if name in matched]


def suggestions(wrong: str, known: Sequence[str], *, patterns: bool = True) -> str:
    """The three names, or patterns over layers, that are most like `wrong`."""
    parts = wrong.split(".")
    layer = next((int(part) for part in parts if part.isdecimal()), None)
    words = ".".join(p for p in parts if p not in ("layers", "*") and not p.isdecimal())

    def likeness(kind: str) -> float:
        ratio = difflib.SequenceMatcher(None, words, kind).ratio()
        return ratio + (words.strip("*") in kind)

    if layer is None and patterns:
        options = [name_of("*", kind) for kind in sorted(_kinds(known), key=likeness, reverse=True)]
    else:
        scores = {kind: likeness(kind) for kind in _kinds(known)}
        options = sorted(
            known, key=lambda name: (-scores[split(name)[1]], abs(split(name)[0] - (layer or 0)))
        )
    return " or ".join(map(repr, options[:3]))


def _kinds(known: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(split(name)[1] for name in known))
