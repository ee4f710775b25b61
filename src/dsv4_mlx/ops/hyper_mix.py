"""Hyper-Connections (mHC), which replace the residual connection by `copies` residual streams.

The op adds one sublayer's output to the streams, and makes the next sublayer's input. A projection
of the streams gives three sets of weights: `pre` sums the streams into that input, `post` spreads
the sublayer's output over them, and `comb` mixes them. Sinkhorn makes `comb` doubly stochastic.

    streams  see `Streams`
    fn       [outputs, copies * width]   the projection, float32 or float16
    base     [outputs], scale [3]        its bias and scales; for the head, [copies] and [1]
    norm     [width]                     the weight of the sublayer's RMSNorm
    ->       the updated streams, the normalised input [batch, tokens, width], and `post` and
             `comb` as the next `Streams.mix` (none for the head)

V4 uses `pre` at once. V4.1 is `lagged`: it uses the previous sublayer's `pre`, which travels as one
more row of the mix.

Writing and reading are one op because they then share a pass over the streams.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from ..formats.matrix import KERNEL_TYPES
from .joined import ALONE, Joined
from .rope import rms
from .small_inputs import in_device_space

_COLUMNS = 128


class Streams(NamedTuple):
    """The residual streams, with a sublayer's output that is not yet written into them."""

    values: mx.array
    """`[batch, tokens, copies, width]`."""
    update: mx.array
    """`[batch, tokens, width]`."""
    mix: mx.array
    """float32 `[batch, tokens, copies + 1, copies]`: how much of the update (row 0), and of each
    old stream (the other rows), goes to each new stream. Lagged streams have one more row."""

    @classmethod
    def of(cls, values: mx.array, shares: mx.array | None = None) -> Streams:
        """Streams with no pending update. For lagged ones, `shares` is the next `pre`."""
        *tokens, copies, width = values.shape
        keep = (mx.arange(-1, copies)[:, None] == mx.arange(copies)).astype(mx.float32)
        mix = mx.broadcast_to(keep, (*tokens, copies + 1, copies))
        if shares is not None:
            mix = mx.concatenate([mix, mx.broadcast_to(shares, (*tokens, copies))[:, :, None]], 2)
        return cls(values, mx.zeros((*tokens, width), values.dtype), mix)

    @property
    def shares(self) -> mx.array:
        """`[batch, tokens, copies]`: of lagged streams, the `pre` weights for the next input."""
        return self.mix[:, :, self.values.shape[2] + 1]

    def mean(self) -> mx.array:
        """`[batch, tokens, 1, width]`: the mean of `written()`, without making each stream."""
        sources = mx.concatenate([self.update[:, :, None], self.values], axis=2)
        weighted = self.mix[:, :, : sources.shape[2]].mean(axis=3, keepdims=True) * sources
        return weighted.sum(axis=2, keepdims=True).astype(sources.dtype)

    def written(self) -> mx.array:
        """`[batch, tokens, copies, width]`: the streams with the update applied."""
        sources = [self.update, *(self.values[:, :, j] for j in range(self.values.shape[2]))]
        first, *rest = (self.mix[:, :, j, :, None] * x[:, :, None] for j, x in enumerate(sources))
        return sum(rest, first).astype(self.values.dtype)


@dataclass(frozen=True)
class HyperMix(Op):
    dtype: mx.Dtype
    fn_dtype: mx.Dtype
    copies: int
    width: int
    rounds: int
    """Sinkhorn iterations; 0 for the head, which needs only `pre`."""
    eps: float
    norm_eps: float
    lagged: bool = False
    whole: bool = False
    """Whether it is one launch and not two, at the price of reading `fn` on only two cores."""

    @property
    def outputs(self) -> int:
        return self.copies * (self.copies + 2) if self.rounds else self.copies

    def reference(
        self, streams: Streams, fn: mx.array, base: mx.array, scale: mx.array, norm: mx.array
    ) -> tuple[mx.array, ...]:
        n, values = self.copies, streams.written()
        logits = rms(values.flatten(2), None, self.norm_eps) @ fn.astype(mx.float32).T
        pre = mx.sigmoid(scale[0] * logits[..., :n] + base[:n]) + self.eps
        shares = streams.shares if self.lagged else pre
        x = rms((shares[..., None] * values).sum(axis=2), norm, self.norm_eps).astype(self.dtype)
        if not self.rounds:
            return values, x
        post = 2 * mx.sigmoid(scale[1] * logits[..., n : 2 * n] + base[n : 2 * n])
        comb = mx.unflatten(scale[2] * logits[..., 2 * n :] + base[2 * n :], -1, (n, n))
        comb = mx.softmax(comb, axis=-1) + self.eps
        for axis in [-2] + [-1, -2] * (self.rounds - 1):
            comb = comb / (comb.sum(axis=axis, keepdims=True) + self.eps)
        return (
            values,
            x,
            mx.concatenate([post[:, :, None], comb, *[pre[:, :, None]] * self.lagged], 2),
        )

    def kernel(
        self,
        target: Target,
        streams: Streams,
        fn: mx.array,
        base: mx.array,
        scale: mx.array,
        norm: mx.array,
        router: Joined = ALONE,
        routing_groups: int = 0,
    ) -> tuple[mx.array, ...]:
        """A `router` is joined to the launch that makes the input, with so many threadgroups."""
        batch, tokens, _, width = streams.values.shape
        sizes: dict[str, Any] = {"T": self.dtype, "WIDTH": width, "OUTPUTS": self.outputs}
        sizes |= {"BLEND": 24 if self.lagged else 20, "ROUNDS": self.rounds}
        defines: dict[str, str | float] = {
            "FN": KERNEL_TYPES[self.fn_dtype],
            "MIX_EPS": self.eps,
            "NORM_EPS": self.norm_eps,
            "KEEP(at, value)": "blend[at] = value" if self.rounds else "",
            "EARLIER(at)": "earlier[at]" if self.lagged else "0.0f",
        }
        launch = partial(target.launch, template=sizes, defines={**defines, **router.defines})
        to_write = {"values": streams.values, "update": streams.update, "earlier": streams.mix}
        to_read = {"base": base, "scale": scale, "norm": norm, **router.inputs}
        written: dict[str, Any] = {"written": (streams.values.shape, self.dtype)}
        read: dict[str, Any] = {"x": ((batch, tokens, width), self.dtype)}
        if self.rounds:
            read["blend"] = (streams.mix.shape, mx.float32)
        groups = (batch * tokens, len(read) + routing_groups, 1)
        read |= router.outputs
        if self.whole:
            # At most 512 threads, each with the same number of 8-value chunks.
            simds = -(-width // (256 * -(-width // 4096)))
            inputs = to_write | to_read | {"fn": fn}
            return (*launch("hyper_whole", inputs, written | read, groups=groups, simds=simds),)
        slices, sharing = width // _COLUMNS, target.tuning.hyper_tokens
        values, partials = launch(
            "hyper_write",
            to_write | {"fn": fn},
            written | {"partials": ((batch, tokens, slices, self.outputs + 1), mx.float32)},
            groups=(-(-batch * tokens // sharing), slices, 1),
            simds=8,
            template=sizes | {"TOKENS": sharing},
            defines=defines,
        )
        to_read |= {"values": values, "partials": in_device_space(partials)}
        to_read |= {"earlier": streams.mix} if self.lagged else {}
        sizes |= {"EARLY": target.tuning.hyper_early_chunks}
        return values, *launch("hyper_read", to_read, read, groups=groups, simds=8, template=sizes)

    def unsupported(self) -> str | None:
        fits = self.copies == 4 and self.width % _COLUMNS == 0
        return None if fits else f"hc_mult must be 4 and hidden_size a multiple of {_COLUMNS}"

    def example(self, size: Size) -> tuple[Any, ...]:
        draw, shape, n = Draw(), (size.batch, size.tokens), self.copies
        streams = Streams(
            draw.normal(*shape, n, self.width, dtype=self.dtype),
            draw.normal(*shape, self.width, dtype=self.dtype),
            draw.normal(*shape, n + 1 + self.lagged, n, std=0.5),
        )
        columns = n * self.width
        fn = draw.normal(self.outputs, columns, dtype=self.fn_dtype, std=columns**-0.5)
        scale = draw.gains(3 if self.rounds else 1)
        return streams, fn, draw.normal(self.outputs), scale, draw.gains(self.width)
