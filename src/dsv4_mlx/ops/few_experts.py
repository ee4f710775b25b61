"""The experts of a few tokens, routed and shared, in two launches.

x        [..., width]
chosen   int32 [..., used], and weights float32 [..., used]
routed   w1, w3 and w2, stacked over experts
shared   w1, w3 and w2 of the shared expert
->       [..., width]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..backend import Op, Size, Target
from ..backend.targets import THREADGROUP_BYTES
from ..backend.tuning import Tuning
from ..formats.adjacent import are_adjacent, bind_adjacent, make_adjacent
from ..formats.draw import Draw
from ..formats.matrix import Matrix, WeightFormat, random_matrix
from . import stacks
from .joined import ALONE, Joined
from .matvec import (
    TILE_ROWS,
    TILE_TOKENS,
    bind_codebooks,
    dots_for,
    example_tokens,
    ragged_columns,
    token_bucket,
)
from .products import exact_product
from .small_inputs import DEVICE_FROM

_SIMDS = 8

Formats = tuple[WeightFormat, WeightFormat]
"""The routed experts' and the shared expert's."""


def swiglu(gate: mx.array, up: mx.array, limit: float) -> mx.array:
    """In float32. The gate is clamped from above only; a limit of 0 means none."""
    gate, up = gate.astype(mx.float32), up.astype(mx.float32)
    if limit:
        gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
    return gate * mx.sigmoid(gate) * up


@dataclass(frozen=True)
class FewExperts(Op):
    up: Formats
    """Of w1, and of w3 unless that is given."""
    down: Formats
    dtype: mx.Dtype
    width: int
    inner: int
    used: int
    limit: float
    tokens: int
    """From `token_bucket`: exactly so many, or any number if that is `TILE_TOKENS`."""
    w3: Formats | None = None
    short: bool = False
    """Whether a variant for any number of tokens gets `chosen` in the `constant` address space."""
    adjacent: bool = False
    """Whether each matrix of the shared expert is bound as one buffer."""

    @classmethod
    def serving(
        cls,
        tuning: Tuning,
        x: mx.array,
        used: int,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
        limit: float,
    ) -> FewExperts:
        """The variant for these arguments."""
        w1, w3, w2 = ((a.format, b.format) for a, b in zip(routed, shared, strict=True))
        count = x.size // x.shape[-1]
        tokens = token_bucket(tuning, count)
        short = tokens == TILE_TOKENS and count * used < DEVICE_FROM
        sizes = (x.shape[-1], shared[0].rows, used)
        other = None if w3 == w1 else w3
        return cls(w1, w2, x.dtype, *sizes, limit, tokens, other, short, are_adjacent(shared))

    def reference(
        self,
        x: mx.array,
        chosen: mx.array,
        weights: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
    ) -> mx.array:
        def expert(x: mx.array, w: Sequence[Matrix], ids: mx.array | None, gain: Any) -> mx.array:
            hidden = swiglu(exact_product(x, w[0], ids), exact_product(x, w[1], ids), self.limit)
            return exact_product(gain * hidden, w[2], ids)

        pairs = mx.repeat(x.reshape(-1, self.width), self.used, axis=0)
        each = expert(pairs, routed, chosen.flatten(), weights.reshape(-1, 1))
        total = each.reshape(*chosen.shape, -1).sum(axis=-2)
        return (total + expert(x, shared, None, 1)).astype(self.dtype)

    def kernel(
        self,
        target: Target,
        x: mx.array,
        chosen: mx.array,
        weights: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
    ) -> mx.array:
        choice = Joined({"chosen": chosen, "weights": weights})
        (hidden,) = self.launch_up(target, x, routed, shared, choice)
        return self.launch_down(target, hidden, chosen, routed, shared, x.shape)

    def launch_up(
        self,
        target: Target,
        x: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
        choice: Joined,
    ) -> list[mx.array]:
        """`[tokens, used + 1, inner]`, and any outputs of `choice`, which says what experts run."""
        tokens = x.size // self.width
        inputs, defines, table = self._bind(routed[:2], shared[:2], "INNER")
        any_count = self.tokens == TILE_TOKENS
        count = "int(threadgroups_per_grid.y - 1) / USED" if any_count else "TOKENS"
        defines |= {"COUNT": count, "LIMIT": self.limit or "INFINITY"}
        sizes, dots, resident = self._common(target.tuning)
        return target.launch(
            "experts_up",
            {**inputs, "x": x, **choice.inputs},
            {"hidden": ((tokens, self.used + 1, self.inner), self.dtype), **choice.outputs},
            groups=(self.inner // TILE_ROWS, tokens * self.used + 1, 1),
            simds=_SIMDS,
            template={**sizes, "TABLE": table, "TABLES": 2 if self.w3 else 1, **choice.template},
            defines={**defines, "DOTS": dots, **choice.defines},
            resident=resident,
        )

    def launch_down(
        self,
        target: Target,
        hidden: mx.array,
        chosen: mx.array,
        routed: Sequence[Matrix],
        shared: Sequence[Matrix],
        shape: tuple[int, ...],
        lookup: Joined = ALONE,
    ) -> mx.array:
        inputs, defines, table = self._bind(routed[2:], shared[2:], "WIDTH")
        count = "x_shape[0]" if self.tokens == TILE_TOKENS else "TOKENS"
        sizes, dots, resident = self._common(target.tuning)
        return target.launch(
            "experts_down",
            {**inputs, "x": hidden, "chosen": chosen, **lookup.inputs},
            {"out": (shape, self.dtype)},
            groups=(self.width // TILE_ROWS * -(-len(hidden) // self.tokens), 1, 1),
            simds=_SIMDS,
            template=sizes | {"TABLE": table},
            defines={**defines, "DOTS": dots, "COUNT": count, **lookup.defines},
            resident=min(-(-self.width // (TILE_ROWS * target.tuning.cores)), resident),
        )[0]

    def _bind(
        self, routed: Sequence[Matrix], shared: Sequence[Matrix], rows: str
    ) -> tuple[dict[str, mx.array], dict[str, str | float], int]:
        """Kernel inputs, the macros that name each matrix, and the largest codebook's size."""
        named = [
            (kind, n, matrix)
            for kind, matrices in (("ROUTED", stacks.for_binding(routed)), ("SHARED", shared))
            for n, matrix in enumerate(matrices)
        ]
        inputs, books, table = bind_codebooks(*(matrix.format for *_, matrix in named))
        defines: dict[str, str | float] = {"PLACE(expert)": "expert"}
        for (kind, n, matrix), book in zip(named, books, strict=True):
            name, adjacent = f"{kind.lower()}{n}", self.adjacent and kind == "SHARED"
            planes, bound = bind_adjacent(matrix, name, rows) if adjacent else matrix.bind(name)
            defines |= {f"{kind}_{n}": matrix.format.kernel_type, f"{kind}_CODEBOOK_{n}": book}
            defines[f"{kind}_PLANES_{n}"] = bound
            inputs |= planes
        return inputs, defines, table

    def _common(self, tuning: Tuning) -> tuple[dict[str, Any], str, int]:
        """Both kernels' template arguments, their kind of dot product, and groups on a core."""
        sizes: dict[str, Any] = {"WIDTH": self.width, "INNER": self.inner, "USED": self.used}
        tiled = tuning.tiled_experts and self.width * self.dtype.size <= self.token_bytes
        sizes |= {"T": self.dtype, "TOKENS": self.tokens, "TILED_EXPERTS": tiled}
        # Without tiles, a thread holds more rows and needs more registers.
        return sizes, dots_for(self.tokens >= tuning.tiled_from), 4 if tiled else 2

    @property
    def token_bytes(self) -> int:
        """The threadgroup memory beside the codebooks, in which tiles need the token to fit."""
        _, _, table = bind_codebooks(*self.up, *(self.w3 or ()))
        return THREADGROUP_BYTES - 4 * table * (2 if self.w3 else 1)

    def unsupported(self) -> str | None:
        return ragged_columns(self.width, self.inner)

    def check(self, *args: Any, **options: Any) -> float:
        # Compiled steps read past a stack's first expert, so the check must do so too.
        with stacks.as_constants():
            return super().check(*args, **options)

    def example(self, size: Size, experts: int = 3) -> tuple[Any, ...]:
        draw, tokens = Draw(), example_tokens(self.tokens, size)
        if self.tokens == TILE_TOKENS:
            most_short = (DEVICE_FROM - 1) // self.used
            tokens = most_short if self.short else max(tokens, most_short + 1)
        shapes = [(self.inner, self.width)] * 2 + [(self.width, self.inner)]
        each = (self.up, self.w3 or self.up, self.down)
        routed, shared = (
            [
                random_matrix(formats[kind], draw, *stack, *shape)
                for formats, shape in zip(each, shapes, strict=True)
            ]
            for kind, stack in enumerate([(experts,), ()])
        )
        if self.adjacent:
            shared = list(map(make_adjacent, shared))
        x = draw.normal(tokens, self.width, dtype=self.dtype, std=5)
        chosen = draw.integers(0, experts, tokens, self.used)
        return x, chosen, draw.normal(tokens, self.used), routed, shared
