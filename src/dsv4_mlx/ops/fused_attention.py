"""`Attend` for one token, with the launch before it, the launch after it, or both, joined in.

With a `window`, attention's launch also does the work of `WindowRows`. With an `output`, the merge
of attention's parts moves into the product with `wo_a`. Neither changes a bit of the result.

    q, cos_sin, sinks, view, cursor   as for `Attend`. With a `window`, `view.new_kv` is not read
    sliding   with a `window`, the `kv`, `norm` and `others` of `WindowRows`; or else empty
    wo_a      with an `output`, a matrix for each group of heads
    ->        the heads, or their product with `wo_a`; then any rings that `WindowRows` would give
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ..backend import Size, Target
from ..backend.op import Fusion, Run
from ..backend.targets import THREADGROUP_BYTES
from .attend import Attend
from .joined import ALONE, Joined
from .matvec import TILE_ROWS, MatVec
from .window import WindowRows


@dataclass(frozen=True)
class FusedAttention(Fusion):
    attend: Attend
    window: WindowRows | None
    output: MatVec | None

    def apart(self, run: Run, *args: Any) -> list[mx.array]:
        q, cos_sin, sinks, view, cursor, sliding, wo_a = args
        rings: list[mx.array] = []
        if self.window:
            kv, norm, *others = sliding
            new_kv, *rings = run(self.window, kv, norm, cos_sin, view.ring, cursor, *others)
            view = view._replace(new_kv=new_kv)
        heads = run(self.attend, q, cos_sin, sinks, view, cursor)
        return [run(self.output, heads, wo_a, None)[0] if self.output else heads, *rings]

    def kernel(self, target: Target, *args: Any) -> list[mx.array]:
        q, cos_sin, sinks, view, cursor, sliding, wo_a = args
        window = ALONE
        if self.window:
            kv, norm, *others = sliding
            window = self.window.joined(kv, norm, view.ring, *others)
            slides = {"SLIDES": str(self.window.all_slots)}
            window = window._replace(defines={**window.defines, **slides})
        parts, *rings = self.attend.launch(target, q, cos_sin, sinks, view, cursor, window)
        if not self.output:
            return [self.attend.merge(target, parts, cos_sin, sinks), *rings]
        width = str(self.attend.rows.width)
        merge = Joined({"cos_sin": cos_sin, "sinks": sinks}, defines={"MERGES": width})
        output = self.output
        if target.tuning.tiled_from == 1:
            # Half as many threadgroups then repeat the merge. The sums do not depend on the block.
            output = replace(output, block=2 * TILE_ROWS)
        return [*output.kernel(target, parts, wo_a, None, merge), *rings]

    def unsupported(self) -> str | None:
        attend, output = self.attend, self.output
        if not attend.split or attend.heads % 8:
            return "attention is not split, or its heads do not fill whole tiles"
        if output and output.columns % attend.rows.width:
            return "a group of wo_a takes part of a head"
        # The other half is for a codebook and the partial sums.
        if output and output.columns * output.dtype.size > THREADGROUP_BYTES // 2:
            return "a group's heads do not fit in threadgroup memory"
        return attend.unsupported() or (output.unsupported() if output else None)

    def example(self, size: Size) -> tuple[Any, ...]:
        size, sliding = size._replace(batch=1, tokens=1), []
        if self.window:
            kv, norm, _, _, _, *others = self.window.example(size)
            sliding = [kv, norm, *others]
        wo_a = self.output.example(size)[1] if self.output else []
        return *self.attend.example(size), sliding, wo_a

    def observe(self, result: Any) -> list[mx.array]:
        return [result[0], *map(self.attend.rows.unpack, result[1:2]), *result[2:]]
