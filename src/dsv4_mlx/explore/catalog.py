"""The names of the values that can be recorded and edited."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from ..config import LayerPlan
from ..errors import Error
from ..hooks import BEFORE_LAYERS
from ..models import Model
from .attach import layers_of


class Kind(NamedTuple):
    """A value that layers have. Its name in layer N is `layers.N.` and its key in `KINDS`."""

    axes: str
    """Those after the batch."""
    meaning: str
    needs: str = ""
    """An attribute of `LayerPlan` that is true in the layers that have this value."""
    fill: float = 0
    """What stands in a trace where there is no value, as for padding."""
    edit_instead: str = ""
    """Set if it is only a view, which the pass does not go on from: what to edit in its place."""
    chooses: bool = False
    """Whether it only decides a top-k choice, and so has no gradient."""

    @property
    def ndim(self) -> int:
        return 2 + self.axes.count(",")

    @property
    def by_row(self) -> bool:
        """Whether its second axis counts compressed rows, and not tokens."""
        return self.axes.startswith("rows")

    def occurs_in(self, plan: LayerPlan) -> bool:
        return not self.needs or bool(getattr(plan, self.needs))


EMBED = "embed"
"""The one name that belongs to no layer."""

_Attention = partial(Kind, edit_instead="attn.queries, attn.selected or attn.heads")
_Pooling = partial(Kind, "rows, span, channels")

KINDS = {
    EMBED: Kind("tokens, hidden", "the tokens' embeddings"),
    "attn.input": Kind("tokens, hidden", "the input of attention, after its norm"),
    "attn.queries": Kind("tokens, heads, head_dim", "the queries, before their norm and RoPE"),
    "attn.rows": Kind("rows, head_dim", "compressed rows, as they are written", "compresses"),
    "attn.selected": Kind(
        "tokens, k", "compressed rows that the indexer picked", "sparse", -1, chooses=True
    ),
    "attn.index_scores": Kind(
        "tokens, rows", "the indexer's scores", "indexed", -math.inf, chooses=True
    ),
    "attn.weights.window": _Attention("tokens, heads, window", "attention to the latest tokens"),
    "attn.weights.compressed": _Attention(
        "tokens, heads, k or rows", "attention to compressed rows", "ratio"
    ),
    "attn.weights.sink": _Attention("tokens, heads", "attention to nothing"),
    "attn.shares": _Attention("tokens, heads, 3", "attention summed: window, compressed, sink"),
    "attn.pooling": _Pooling("each token's weight in a row", "pools", edit_instead="attn.rows"),
    "attn.index_pooling": _Pooling(
        "each token's weight in an index key", "overlaps", edit_instead="attn.index_scores"
    ),
    "attn.heads": Kind("tokens, heads, head_dim", "each head's output, before the projection"),
    "attn.output": Kind("tokens, hidden", "the output of attention"),
    "attn.mix": Kind("tokens, from, to", "how the streams mix around attention"),
    "attn.write": Kind("tokens, streams", "how much of that output each stream gets"),
    "attn.read": Kind("tokens, streams", "how much of each stream the experts read", "lagged"),
    "ffn.input": Kind("tokens, hidden", "the input of the experts, after its norm"),
    "ffn.router_logits": Kind("tokens, experts", "the router's logits"),
    "ffn.experts": Kind("tokens, used", "the chosen experts", fill=-1, chooses=True),
    "ffn.expert_weights": Kind("tokens, used", "the weights of the chosen experts"),
    "ffn.expert_outputs": Kind("tokens, used, hidden", "their outputs, before those weights"),
    "ffn.shared_output": Kind("tokens, hidden", "the output of the shared expert"),
    "ffn.output": Kind("tokens, hidden", "the output of the experts"),
    "ffn.mix": Kind("tokens, from, to", "how the streams mix around the experts"),
    "ffn.write": Kind("tokens, streams", "how much of that output each stream gets"),
    "ffn.read": Kind("tokens, streams", "how much of each stream is read next", "lagged"),
    "engram.gates": Kind(
        "tokens, streams",
        "how much each stream takes from Engram",
        "engram",
        edit_instead="engram.output",
    ),
    "engram.output": Kind("tokens, streams, hidden", "what Engram adds to the streams", "engram"),
    "streams": Kind("tokens, streams, hidden", "the residual streams after the layer"),
}


def name_of(layer: int | str, kind: str) -> str:
    return EMBED if kind == EMBED else f"layers.{layer}.{kind}"


def split(name: str) -> tuple[int, str]:
    """The layer and the kind."""
    if name == EMBED:
        return BEFORE_LAYERS, EMBED
    _, layer, kind = name.split(".", 2)
    return int(layer), kind


def names_in(plans: Mapping[int, LayerPlan]) -> list[str]:
    """Every name of a model with these layers."""
    return [EMBED] + [
        name_of(number, name)
        for number, plan in plans.items()
        for name, kind in KINDS.items()
        if name != EMBED and kind.occurs_in(plan)
    ]


def names(model: Model, *patterns: str) -> list[str]:
    """The names that `record` can keep for this model: all, or those that match any pattern."""
    known = names_in({number: layer.plan for number, layer in layers_of(model).items()})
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


def editable_names(model: Model, pattern: str) -> list[str]:
    """Those that match, without the views. A pattern that matches only views raises."""
    matched = names(model, pattern)
    found = [name for name in matched if not KINDS[split(name)[1]].edit_instead]
    if not found:
        raise Error(
            f"{pattern!r} is only a view: it is computed for `record`, and the model does not go "
            f"on from it. Use {KINDS[split(matched[0])[1]].edit_instead} instead."
        )
    return found


def differentiable_names(model: Model, *patterns: str) -> list[str]:
    """Those that match and have a gradient. A pattern that matches none such raises."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [n for n in editable_names(model, pattern) if not KINDS[split(n)[1]].chooses]
        if not found:
            raise Error(
                f"{pattern!r} only decides a top-k choice, so it has no gradient. Use attn.rows or "
                "ffn.expert_weights, or try other choices with dsv4_mlx.edit."
            )
        matched.update(found)
    return [name for name in names(model) if name in matched]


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
