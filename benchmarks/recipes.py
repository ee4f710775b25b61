"""The demo model's KL divergence from itself under ds4's GGUF recipe, and under the affine ones.

The demo's experts have 128 columns, and a GGUF block has 256 values, so `dsv4 convert` refuses it.
Here two neighbouring rows share each block, which takes exactly as many bits a weight. Each model
runs with its values widened to float32 (blocks by the `gguf` package), which is quicker on a CPU.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import ggml
import mlx.core as mx
import mlx.nn as nn
import numpy as np

from dsv4_mlx.bench.scoring import windows_for
from dsv4_mlx.checkpoint.build import require_now, skeleton
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.slots import Slot
from dsv4_mlx.checkpoint.sources import DEMO
from dsv4_mlx.checkpoint.tensors import from_disk
from dsv4_mlx.convert import importance
from dsv4_mlx.convert.blocks import QUANTIZERS, Quantizer
from dsv4_mlx.convert.gguf_recipe import type_of, weights_of
from dsv4_mlx.convert.quantize import requantize
from dsv4_mlx.formats.matrix import DTYPES, Affine, Matrix
from dsv4_mlx.loading import load_model, tokenizer_of

Moments = dict[str, np.ndarray]
Recipe = Callable[[Slot, Matrix], mx.array]
"""Gives the values that a parameter has after conversion."""

WINDOW = 512


def unchanged(slot: Slot, matrix: Matrix) -> mx.array:
    return matrix.dequantize()


def affine(group: int, moments: Moments, slot: Slot, matrix: Matrix) -> mx.array:
    if slot.routed:
        inputs = moments[importance.key_of(slot.path)]
        matrix = requantize(matrix, Affine(2, group, mx.bfloat16), inputs)
    return matrix.dequantize()


def ds4(
    quantizers: dict[str, Quantizer], moments: Moments | None, slot: Slot, matrix: Matrix
) -> mx.array:
    name, values = type_of(slot), matrix.dequantize()
    if name not in quantizers:
        return values.astype(DTYPES[name])

    def rounded(rows: mx.array, weights: mx.array) -> mx.array:
        blocks = quantizers[name](rows.reshape(-1, 2 * len(weights)), mx.tile(weights, 2))
        return ggml.widened(name, blocks, rows.shape)

    if not slot.routed or moments is None:
        return rounded(values, mx.ones(values.shape[-1]))
    squares = importance.diagonal(moments[importance.key_of(slot.path)])
    return mx.stack(list(map(rounded, values, mx.array(weights_of(squares)))))


@contextmanager
def converted(recipe: Recipe) -> Iterator[Path]:
    """A folder that holds the demo under `recipe`, without its MTP head."""
    arrays = {}
    for entry in skeleton(open_checkpoint(Folder(DEMO)))[1]:
        if not entry.slot.path.startswith("mtp."):
            values = recipe(entry.slot, entry.read(from_disk(DEMO), require_now))
            kind = mx.int32 if entry.slot.key == "tid2eid" else mx.float32
            arrays[f"{entry.slot.path}.weight"] = values.astype(kind)
    with tempfile.TemporaryDirectory() as folder:
        mx.save_safetensors(f"{folder}/model.safetensors", arrays)
        shutil.copy(DEMO / "config.json", folder)
        yield Path(folder)


def log_probabilities(recipe: Recipe, windows: list[list[int]]) -> mx.array:
    with converted(recipe) as folder:
        model, parts = load_model(folder, dtype=mx.float32), []
    for window in windows:
        parts.append(nn.log_softmax(model(mx.array([window[:-1]]))[0]))
        mx.eval(parts[-1])
    return mx.concatenate(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--library", type=Path, help="libggml-base, for a row of llama.cpp's")
    parser.add_argument("--max-tokens", type=int, default=4096, help="of each file")
    args, demo = parser.parse_args(), open_checkpoint(Folder(DEMO))
    text, calibration = (
        windows_for(demo, tokenizer_of(demo), path.read_text("utf-8"), WINDOW, args.max_tokens)
        for path in (args.text, args.calibration)
    )
    moments: Moments = {}
    with converted(unchanged) as folder:
        model, entries = skeleton(open_checkpoint(Folder(folder)), dtype=mx.float32)
        importance.measure(model, entries, from_disk(folder), calibration, moments.__setitem__)
    recipes: dict[str, Recipe] = {
        "GGUF, calibrated": partial(ds4, QUANTIZERS, moments),
        "2 bits in 128s, calibrated": partial(affine, 128, moments),
        "2 bits in 64s, calibrated": partial(affine, 64, moments),
        "GGUF": partial(ds4, QUANTIZERS, None),
    }
    if args.library:
        theirs = {name: ggml.quantizer(args.library, name) for name in QUANTIZERS}
        recipes["GGUF, calibrated, by llama.cpp"] = partial(ds4, theirs, moments)
    wanted = log_probabilities(unchanged, text)
    for label, recipe in recipes.items():
        got = log_probabilities(recipe, text)
        kl = (mx.exp(wanted) * (wanted - got)).sum(axis=-1)
        agreement = (wanted.argmax(axis=-1) == got.argmax(axis=-1)).mean().item()
        print(
            f"{label:33}KL {kl.mean().item():.4f} ± {kl.std().item() / len(kl) ** 0.5:.4f}, "
            f"top-1 {agreement:.1%} on {len(kl)} tokens",
            flush=True,
        )


if __name__ == "__main__":
    main()
