"""Sorts (token, expert) pairs by expert, and cuts each expert's run into tiles for `MatMul`.

    ids      int32 [pairs]      each pair's expert; at least `FEWEST` of them
    experts  how many there are
    ->       see `Pairs`

An expert whose pairs start at index p of the sorted order has the tiles from `p // size + expert`
on. That leaves room however the pairs are spread, so the host can size the matmul's grid without
waiting for the counts. Spare tiles are empty.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend import Op, Size, Target
from ..formats.draw import Draw
from .small_inputs import DEVICE_FROM

FEWEST = DEVICE_FROM


class Pairs(NamedTuple):
    ids: mx.array
    order: mx.array
    """int32 `[pairs]`: the stable argsort of `ids`."""
    tiles: mx.array
    """int32 `[tiles, 3]`: an expert, and where in `order` the tile starts and stops."""


@dataclass(frozen=True)
class ByExpert(Op):
    size: int
    """The most pairs in a tile."""

    def reference(self, ids: mx.array, experts: int) -> Pairs:
        order, numbers = mx.argsort(ids).astype(mx.int32), mx.arange(max(experts, FEWEST) + 1)
        edges = mx.searchsorted(ids[order], numbers).astype(mx.int32)
        firsts, tile = edges // self.size + numbers, mx.arange(self._tiles(ids, experts))
        expert = mx.searchsorted(firsts, tile, side="right").astype(mx.int32) - 1
        start, stop = edges[expert] + (tile - firsts[expert]) * self.size, edges[expert + 1]
        ends = [mx.minimum(place, stop) for place in (start, start + self.size)]
        return Pairs(ids, order, mx.stack([expert, *ends], axis=1))

    def kernel(self, target: Target, ids: mx.array, experts: int) -> Pairs:
        order, tiles = target.launch(
            "by_expert",
            {"ids": ids},
            {"order": (ids.shape, mx.int32), "tiles": ((self._tiles(ids, experts), 3), mx.int32)},
            groups=(max(experts, FEWEST), 1, 1),
            simds=8,
            template={"SIZE": self.size},
        )
        return Pairs(ids, order, tiles)

    def _tiles(self, ids: mx.array, experts: int) -> int:
        return ids.size // self.size + max(experts, FEWEST)

    def example(self, size: Size) -> tuple[Any, ...]:
        # Expert 1 has no pairs, and the last has a third of them.
        ids = mx.minimum(Draw().integers(0, 30, 6 * size.batch * size.tokens + 301), 20)
        return mx.where(ids == 1, 0, ids), 21

    def error(self, got: Any, want: Any) -> float:
        return 0.0 if all(map(mx.array_equal, got, want)) else float("inf")
