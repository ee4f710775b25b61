"""The weighted error of our GGUF quantisers, as a share of llama.cpp's on the same matrices.

The error is `sum(importance * error ** 2)`. The exit status is 1 if any is over 5% larger.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import ggml
import mlx.core as mx
import numpy as np

import dsv4_mlx
from dsv4_mlx.convert.blocks import QUANTIZERS
from dsv4_mlx.layers.linear import matrix_of

SHAPE = (64, 2048)


def matrices(rng: np.random.Generator) -> Iterator[tuple[str, mx.array]]:
    normal = mx.array(0.02 * rng.standard_normal(SHAPE, np.float32))
    yield "normal", normal
    yield (
        "normal, as FP4",
        mx.dequantize(*mx.quantize(normal, mode="mxfp4"), mode="mxfp4", dtype=mx.float32),
    )
    yield "heavy tails", mx.array(0.02 * rng.standard_t(4, SHAPE).astype(np.float32))
    experts = matrix_of(dsv4_mlx.load_model().layers[3].ffn.experts.w1).dequantize()
    yield "the demo's experts", experts.reshape(-1, SHAPE[1])[: SHAPE[0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="llama.cpp's libggml-base")
    args, rng, worst = parser.parse_args(), np.random.default_rng(0), 0.0
    print(f"{'type':9}{'matrix':20}{'importance':12}{'ours':>10}{'llama.cpp':>11}{'share':>8}")
    spreads = {"even": 0, "uneven": 1, "outliers": 2.5}
    for name, (label, x), spread in product(QUANTIZERS, matrices(rng), spreads):
        weights = mx.array(np.exp(spreads[spread] * rng.standard_normal(SHAPE[1], np.float32)))
        ours, theirs = (
            float((weights * (ggml.widened(name, each(x, weights), SHAPE) - x).square()).sum())
            / float((weights * x.square()).sum())
            for each in (QUANTIZERS[name], ggml.quantizer(args.library, name))
        )
        worst = max(worst, ours / theirs)
        print(f"{name:9}{label:20}{spread:12}{ours:10.3g}{theirs:11.3g}{ours / theirs:8.1%}")
    return int(worst > 1.05)


if __name__ == "__main__":
    raise SystemExit(main())
