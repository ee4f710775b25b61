"""Direct logit attribution: one logit, split among the parts that wrote to the residual streams.

With the Hyper-Connections' weights and the final norm's scale held at the values that they had, a
logit is linear in every sublayer's output. All those weights are scalars, one for each stream, so
an output counts along one direction, times a gain that is traced back from the head.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

import mlx.core as mx

from ..backend import Backend
from ..cache import Step
from ..errors import Error
from ..hooks import BEFORE_LAYERS, Hook
from ..layers.linear import look_up, matrix_of, project
from ..models import Model
from .attach import Block, layers_of
from .prompts import TokenIds, one_prompt

_NEEDED = {
    *("embed", "engram.output", "attn.heads", "ffn.read"),
    *("ffn.experts", "ffn.expert_weights", "ffn.expert_outputs", "ffn.shared_output"),
    *(f"{sublayer}.{part}" for sublayer in ("attn", "ffn") for part in ("output", "write", "mix")),
}


@dataclass(frozen=True)
class Attribution:
    """What each part added to one logit. `embed`, `engram`, `attn` and `ffn` sum to `logit`."""

    logit: mx.array
    """The model's own logit, or the difference of two."""
    embed: mx.array
    engram: mx.array
    """`[layers]`; zero in layers that have none."""
    attn: mx.array
    """`[layers]`."""
    ffn: mx.array
    """`[layers]`."""
    heads: mx.array
    """`[layers, heads]`, which sum to `attn`."""
    experts: mx.array
    """`[layers, routed experts]`; zero for those not chosen. With `shared` they sum to `ffn`."""
    shared: mx.array
    """`[layers]`: the shared expert."""


def logit_attribution(
    model: Model, tokens: TokenIds, target: int, *, versus: int | None = None
) -> Attribution:
    """Split the logit of `target`, as the token after one prompt, by layer, head and expert.

    With `versus` it splits the difference of the two logits. Only direct effects count: what a
    part changes through later layers is credited to those layers.
    """
    layers, config = layers_of(model), model.config
    for token in (target,) if versus is None else (target, versus):
        if not isinstance(token, Integral) or not 0 <= token < config.vocab_size:
            raise Error(
                f"There is no token id {token!r:.40}: this model's ids run from 0 to "
                f"{config.vocab_size - 1}. Take one from tokenizer.encode(text)."
            )
    if any(model.hooks.edits(layer, "streams") for layer in layers):
        raise Error(
            "An edit of `streams` overwrites what the layers below wrote, so the logit cannot be "
            "split among them. Edit attn.output or ffn.output instead, or leave the block."
        )
    ids = mx.array([[int(target)] if versus is None else [int(target), int(versus)]])
    signs = mx.array([1.0, -1.0])[: ids.size]
    last = _LastToken()
    with Block(model, lambda: last, None):
        logits, final = model.read(one_prompt(tokens))

    # How much of each stream the head reads, and the direction in which that raises the logit.
    final, top = final[:, -1:].astype(mx.float32), max(layers)
    if layers[top].plan.lagged:
        gains = last.values[top, "ffn.read"]
    else:
        gains = model.hc_head.shares(final, model.norm)[0, 0]
    norm_scale = mx.rsqrt((gains @ final[0, 0]).square().mean() + model.norm.eps)
    direction = signs @ _head_rows(model, ids) * model.norm.weight * norm_scale

    parts: dict[str, list[mx.array]] = {}
    for number, layer in reversed(layers.items()):
        seen = {kind: value for (at, kind), value in last.values.items() if at == number}
        to_ffn, gains = gains @ seen["ffn.write"] * direction, seen["ffn.mix"] @ gains
        to_attn, gains = gains @ seen["attn.write"] * direction, seen["attn.mix"] @ gains
        routed = seen["ffn.expert_outputs"] @ to_ffn * seen["ffn.expert_weights"]
        # The output projection is linear, so each head can go through it with the others zeroed.
        heads = seen["attn.heads"]
        alone = (mx.eye(len(heads))[:, :, None] * heads).flatten(1)[None]
        engram = seen.get("engram.output")
        found = {
            "engram": mx.array(0.0) if engram is None else gains @ engram @ direction,
            "attn": seen["attn.output"] @ to_attn,
            "ffn": seen["ffn.output"] @ to_ffn,
            "heads": layer.attn.output(alone, Backend())[0] @ to_attn,
            "experts": mx.zeros(config.n_routed_experts).at[seen["ffn.experts"]].add(routed),
            "shared": seen["ffn.shared_output"] @ to_ffn,
        }
        mx.eval(found)  # Layer by layer, since the projection dequantises its matrices.
        for name, value in found.items():
            parts.setdefault(name, []).insert(0, value)
    return Attribution(
        logit=logits[0, -1, ids[0]] @ signs,
        embed=gains.sum() * (last.values[BEFORE_LAYERS, "embed"] @ direction),
        **{name: mx.stack(values) for name, values in parts.items()},
    )


class _LastToken(Hook):
    """Keeps only the last token's values, so a long prompt costs no more memory than a short."""

    def __init__(self) -> None:
        self.values: dict[tuple[int, str], mx.array] = {}

    def wants(self, layer: int, kind: str) -> bool:
        return kind in _NEEDED

    def __call__(self, step: Step, kind: str, value: mx.array) -> mx.array:
        dtype = mx.int32 if kind == "ffn.experts" else mx.float32
        # An index that is an array copies. A slice would keep every token's values alive.
        kept = self.values[step.layer, kind] = value[0][mx.array([-1])][0].astype(dtype)
        mx.eval(kept)
        return value


def _head_rows(model: Model, ids: mx.array) -> mx.array:
    """`[ids, hidden]`: those tokens' rows of the head's matrix."""
    if matrix_of(model.head) is not None:
        return look_up(model.head, ids, mx.float32)[0]

    # With an adapter there is no one matrix. The head is linear, so its gradient is the row.
    def logits(x: mx.array) -> mx.array:
        every = project(Backend(), x, precise=[model.head])[0]
        return mx.take_along_axis(every, ids[..., None], axis=-1).sum()

    rows: mx.array = mx.grad(logits)(mx.zeros((*ids.shape, model.config.hidden_size)))
    return rows[0]
