"""How long `dsv4 convert --gguf-path` takes to quantise one of Flash's layers.

The weights are random, in the release's formats. Reading and writing the disk are left out.
Without a GPU the times are CPU seconds, which a busy machine does not stretch.
"""

from __future__ import annotations

import argparse
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from dsv4_mlx.bench.random import LAYOUTS
from dsv4_mlx.checkpoint.slots import slots_of
from dsv4_mlx.config.presets import FLASH
from dsv4_mlx.convert.gguf_recipe import encode, tensor_of
from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.formats.matrix import random_matrix
from dsv4_mlx.models.registry import make_model

ON_CPU = mx.default_device() == mx.cpu
clock, UNIT = (time.process_time, "CPU s") if ON_CPU else (time.perf_counter, "s")


def timed(slabs: Iterator[mx.array], nbytes: float, limit: float) -> tuple[float, float]:
    """Seconds for all `nbytes`, and the share of them that was measured within `limit`."""
    start, done = clock(), 0
    for data in slabs:
        done += np.array(data).nbytes
        if clock() - start > limit:
            break
    return (clock() - start) * nbytes / done, done / nbytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--experts",
        type=int,
        default=FLASH.n_routed_experts,
        help="how many to make; the time of the others is estimated from theirs",
    )
    parser.add_argument(
        "--limit", type=float, default=12, help="seconds for a tensor, before the rest is estimated"
    )
    args = parser.parse_args()
    config = replace(FLASH, n_routed_experts=args.experts, num_experts_per_tok=1)
    seconds: Counter[str] = Counter()
    draw, peak, whole = Draw(), 0, True
    for slot in slots_of(make_model(config)):
        if not slot.path.startswith("layers.4.") or len(slot.shape) == 1:
            continue
        format = next(f for path, f in LAYOUTS["release"].items() if re.search(path, slot.path))
        matrix, tensor = random_matrix(format, draw, *slot.shape), tensor_of(slot)
        squares = np.exp(draw.normal(slot.shape[0], slot.shape[-1])) if slot.routed else None
        mx.eval(matrix.planes)
        mx.reset_peak_memory()
        nbytes = tensor.nbytes * (FLASH.n_routed_experts / args.experts if slot.routed else 1)
        spent, share = timed(encode(matrix, tensor, squares), nbytes, args.limit)
        seconds[tensor.type] += spent
        peak, whole = max(peak, mx.get_peak_memory()), whole and share == 1
        note = f", estimated from the first {share:.2%}" * (share < 1)
        print(f"{tensor.name:40}{tensor.type:8}{spent:9.2f} {UNIT}{note}", flush=True)
    each = ", ".join(f"{kind} {spent:.1f}" for kind, spent in seconds.items())
    print(
        f"One layer{'' if whole else ', estimated'}: {seconds.total():.1f} {UNIT} ({each}), "
        f"in at most {peak / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    main()
