"""The training loss: next token, MTP and indexer, from one pass of the package's own model.

The reference ops are written to be read. The three that would dominate a step (attention, the
stream mix and the experts) are replaced by dense equivalents, for whole sequences only.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from network import cross_entropy, draft_logits

from dsv4_mlx.backend import Backend, Op
from dsv4_mlx.cache import Step
from dsv4_mlx.config import Rope
from dsv4_mlx.layers.experts import MoE
from dsv4_mlx.models import Model
from dsv4_mlx.ops.attend import Attend, KVView
from dsv4_mlx.ops.few_experts import swiglu
from dsv4_mlx.ops.hyper_mix import HyperMix, Streams
from dsv4_mlx.ops.index_scores import IndexScores
from dsv4_mlx.ops.rope import cos_sin_at, rms, rotate
from dsv4_mlx.runner.runner import differentiable_pass

MTP_WEIGHT = 0.3
LONGEST_GAP = 32768
_MASKED = -1e9
_SINK_ROWS = 8
"""One row of zeros is the sink; the others keep the matrix products aligned."""


class Batch(NamedTuple):
    tokens: mx.array
    """`[batch, length + 2]`."""
    positions: mx.array
    """`[batch, length]`."""
    crowding: mx.array
    """`[batch, length]`: the logarithm of how many tokens each one stands for."""

    @classmethod
    def of(cls, tokens: np.ndarray, rng: np.random.Generator | None = None) -> "Batch":
        """With `rng`, the positions of some sequences jump once, as if text had been left out.

        Short sequences then show the distances of long ones, and the model stays legible far
        past its training length. Ratio-128 rows before a jump also count for those left out.
        """
        batch, length = tokens.shape[0], tokens.shape[1] - 2
        at, cut, gap = np.arange(length), np.ones((batch, 1)), np.zeros((batch, 1))
        if rng is not None:
            cut = rng.integers(length // 8, length * 3 // 4, cut.shape)
            gap = 256 * (LONGEST_GAP / 256) ** rng.random(gap.shape) * (rng.random(gap.shape) < 0.3)
        positions = (at + gap * (at >= cut)).astype(np.int32)
        crowding = (np.log1p(gap / cut) * (at < cut)).astype(np.float32)
        return cls(mx.array(tokens), mx.array(positions), mx.array(crowding))


@dataclass(kw_only=True)
class _GappedStep(Step):
    positions: mx.array

    def cos_sin(self, rope: Rope) -> mx.array:
        if rope not in self.tables:
            self.tables[rope] = cos_sin_at(rope, self.positions)
        return self.tables[rope]

    def group_cos_sin(self, rope: Rope, ratio: int) -> mx.array:
        return self.cos_sin(rope)[:, ::ratio]


class _Training(Backend):
    """Runs one pass, and collects the indexers' losses and the experts' loads on the way."""

    def __init__(self, crowding: mx.array, dropout: mx.array | None, sparse: bool) -> None:
        super().__init__()
        self.crowding, self.dropout, self.sparse = crowding, dropout, sparse
        self.divergences: list[mx.array] = []
        self.loads: list[mx.array] = []

    def run(self, op: Op, *args: Any) -> Any:
        if isinstance(op, Attend):
            return self._attend(op, *args[:4])
        if isinstance(op, HyperMix):
            return self._hyper_mix(op, *args)
        result = op.reference(*args)
        if isinstance(op, IndexScores):
            self._index_scores = result
        return result

    def _attend(
        self, op: Attend, q: mx.array, cos_sin: mx.array, sinks: mx.array, view: KVView
    ) -> mx.array:
        """Each block of `window` tokens meets its own rows, the last block's and all compressed."""
        q = mx.unflatten(q, -1, (op.heads, -1))
        batch, tokens, heads, width = q.shape
        size, blocks, now = op.window, tokens // op.window, mx.arange(tokens)[:, None]
        own = mx.unflatten(view.new_kv, 1, (blocks, size))
        rows = [mx.pad(own, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1], own]
        then = now - now % size + mx.arange(-size, size)
        biases = [mx.where((then >= 0) & (then <= now) & (then > now - size), 0.0, _MASKED)]
        if op.ratio:
            count = view.extent
            compressed = view.compressed[:, None, :count]
            rows.append(mx.broadcast_to(compressed, (batch, blocks, count, width)))
            visible = mx.arange(count) < (now + 1) // op.ratio
            if op.picked and self.sparse and count > op.picked:
                scores = mx.stop_gradient(self._index_scores[..., :count])
                visible = visible & (scores >= mx.sort(scores, axis=-1)[..., -op.picked, None])
            bias = mx.where(visible, 0.0, _MASKED)
            if not op.picked:
                past_gap = (self.crowding == 0)[..., None]
                bias = bias + past_gap * self.crowding[:, None, :: op.ratio]
            biases.append(bias)
        rows.append(mx.zeros((batch, blocks, _SINK_ROWS, width)))
        biases.append(mx.where(mx.arange(_SINK_ROWS) == 0, 0.0, _MASKED))
        rows = mx.concatenate(rows, axis=2)
        bias = mx.concatenate([mx.broadcast_to(b, (batch, tokens, b.shape[-1])) for b in biases], 2)
        sink = sinks[:, None] * (mx.arange(rows.shape[2]) == rows.shape[2] - _SINK_ROWS)

        query = rotate(rms(q, None, op.eps), cos_sin[:, :, None]).reshape(batch, blocks, -1, width)
        logits = (query @ (rows * width**-0.5).swapaxes(2, 3)).reshape(batch, tokens, heads, -1)
        weights = mx.softmax(logits + mx.stop_gradient(bias)[:, :, None] + sink, axis=-1)
        if op.picked:
            attended = mx.stop_gradient(weights).sum(axis=2)[..., 2 * size : -_SINK_ROWS]
            scores = mx.where(visible, self._index_scores[..., :count], _MASKED)
            self.divergences.append(_divergence(attended, scores))
        out = weights.reshape(batch, blocks, size * heads, -1) @ rows
        return rotate(out.reshape(q.shape), cos_sin[:, :, None], inverse=True).flatten(2)

    def _hyper_mix(
        self,
        op: HyperMix,
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        norm: mx.array,
    ) -> tuple[mx.array, ...]:
        n, update = op.copies, streams.update
        if self.dropout is not None:
            kept = mx.random.uniform(shape=update.shape) >= self.dropout
            update = update * (kept / (1 - self.dropout))
        sources = mx.concatenate([update[:, :, None], streams.values], axis=2)
        values = (streams.mix[..., None] * sources[:, :, :, None]).sum(axis=2)
        logits = rms(values.flatten(2), None, op.norm_eps) @ fn.T
        if not op.rounds:
            pre = scale * logits + base
        else:
            gains = [mx.repeat(s, k) for s, k in zip(scale.split(3), (n, n, n * n), strict=True)]
            pre, post, comb = mx.split(mx.concatenate(gains) * logits + base, [n, 2 * n], axis=-1)
        x = rms(((mx.sigmoid(pre) + op.eps)[..., None] * values).sum(axis=2), norm, op.norm_eps)
        if not op.rounds:
            return values, x
        comb = _sinkhorn(mx.softmax(mx.unflatten(comb, -1, (n, n)), axis=-1) + op.eps, op.rounds)
        return values, x, mx.concatenate([2 * mx.sigmoid(post)[:, :, None], comb], axis=2)


def _sinkhorn(start: mx.array, rounds: int) -> mx.array:
    """Only the last two rounds are differentiated: all of them would double a step's launches."""
    axes = [-2] + [-1, -2] * (rounds - 1)
    comb = fixed = mx.stop_gradient(start)
    for axis in axes[:-4]:
        comb = comb / comb.sum(axis=axis, keepdims=True)
    comb = start * (comb / fixed)
    for axis in axes[-4:]:
        comb = comb / comb.sum(axis=axis, keepdims=True)
    return comb


def _divergence(attended: mx.array, scores: mx.array) -> mx.array:
    """KL from the attention that the compressed rows got to the softmax of their index scores."""
    target = attended / (attended.sum(axis=-1, keepdims=True) + 1e-20)
    predicted = scores - mx.logsumexp(scores, axis=-1, keepdims=True)
    return (target * (mx.log(target + 1e-20) - predicted)).sum(axis=-1).mean()


class _DenseMoE(MoE):
    """Every expert on every token. With so few, three large products beat gathering."""

    def __call__(self, x: mx.array, step: Step, logits: mx.array | None = None) -> mx.array:
        rows, w = x.flatten(0, 1), self.experts
        chosen, weights = (part.flatten(0, 1) for part in self.gate(x, step))
        count = w.w1.weight.shape[0]
        used = (chosen[..., None] == mx.arange(count)).astype(mx.float32)
        if "bias" in self.gate:
            step.backend.loads.append(used.sum(axis=1).mean(axis=0))
        gate, up = (rows @ stack.weight.flatten(0, 1).T for stack in (w.w1, w.w3))
        inner = mx.unflatten(swiglu(gate, up, self.limit), -1, (count, -1))
        inner = inner * (used * weights[..., None]).sum(axis=1)[..., None]
        routed = inner.flatten(1) @ w.w2.weight.swapaxes(1, 2).flatten(0, 1)
        return (routed + self._shared(rows, step.backend)).reshape(x.shape)


class _Detached(nn.Linear):
    """Keeps the indexer's loss out of the rest of the model, as DeepSeek does."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(mx.stop_gradient(x))


def adapt(model: Model) -> None:
    """Ready a model for `losses`. Its parameters stay as they are."""
    for name, module in model.named_modules():
        if type(module) is MoE:
            module.__class__ = _DenseMoE
        elif type(module) is nn.Linear and ".indexer." in name:
            module.__class__ = _Detached


def losses(
    model: Model, batch: Batch, dropout: mx.array | None = None, sparse: bool = True
) -> tuple[mx.array, mx.array, list[mx.array]]:
    """The total, its three parts, and the share of tokens that each score-routed expert got.

    Unless `sparse`, attention sees every compressed row, which is how an indexer is warmed up.
    """
    tokens, following = batch.tokens[:, :-2], batch.tokens[:, 1:-1]
    plain, cache = differentiable_pass(model, tokens)
    backend = _Training(batch.crowding, dropout, sparse)
    step = _GappedStep(backend, tokens, plain.cursor, plain.extents, positions=batch.positions)
    logits, streams = model.forward(step, cache).output()
    main = cross_entropy(logits, following)
    draft = cross_entropy(draft_logits(model, streams, following, step), batch.tokens[:, 2:])
    indexer = mx.stack(backend.divergences).mean()
    return main + MTP_WEIGHT * draft + indexer, mx.stack([main, draft, indexer]), backend.loads
