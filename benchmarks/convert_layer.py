"""How long `dsv4 convert --gguf-path` takes to quantise one of Flash's layers.

The weights are random, in the release's formats. Reading and writing the disk are left out.
"""

from __future__ import annotations

import argparse
import re
import time
from collections import Counter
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=FLASH.n_routed_experts, help="if fewer")
    config = replace(FLASH, n_routed_experts=parser.parse_args().experts, num_experts_per_tok=1)
    seconds: Counter[str] = Counter()
    draw, peak = Draw(), 0
    for slot in slots_of(make_model(config)):
        if not slot.path.startswith("layers.4.") or len(slot.shape) == 1:
            continue
        format = next(f for path, f in LAYOUTS["release"].items() if re.search(path, slot.path))
        matrix, tensor = random_matrix(format, draw, *slot.shape), tensor_of(slot)
        squares = np.exp(draw.normal(slot.shape[0], slot.shape[-1])) if slot.routed else None
        mx.eval(matrix.planes)
        mx.reset_peak_memory()
        start = time.perf_counter()
        nbytes = sum(np.array(data).nbytes for data in encode(matrix, tensor, squares))
        seconds[tensor.type] += time.perf_counter() - start
        assert nbytes == tensor.nbytes
        peak = max(peak, mx.get_peak_memory())
    each = ", ".join(f"{kind} {spent:.1f}" for kind, spent in seconds.items())
    print(f"One layer: {seconds.total():.1f} s ({each}), in at most {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
