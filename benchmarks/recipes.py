"""The demo model's KL divergence from itself under ds4's GGUF recipe, and under the affine ones.

The demo's experts have 128 columns, and a GGUF block has 256 values, so `dsv4 convert` refuses it.
Here two neighbouring rows share each block, which takes exactly as many bits a weight. The blocks
are widened by the `gguf` package and scored as `dsv4 eval` would.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import ggml
import mlx.core as mx

from dsv4_mlx.backend import open_backend
from dsv4_mlx.bench.scoring import score, windows_for
from dsv4_mlx.checkpoint.build import require_now, skeleton
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.sources import DEMO
from dsv4_mlx.checkpoint.tensors import from_disk
from dsv4_mlx.convert import importance
from dsv4_mlx.convert.blocks import QUANTIZERS, Quantizer
from dsv4_mlx.convert.convert import Recipe, convert
from dsv4_mlx.convert.gguf_recipe import type_of, weights_of
from dsv4_mlx.formats.matrix import DTYPES
from dsv4_mlx.loading import tokenizer_of


def rounded(values: mx.array, weights: mx.array, name: str, quantize: Quantizer) -> mx.array:
    blocks = quantize(values.reshape(-1, 2 * values.shape[-1]), mx.tile(weights, 2))
    return ggml.widened(name, blocks, values.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--library", type=Path, help="libggml-base, for a row of llama.cpp's")
    parser.add_argument("--max-tokens", type=int, default=8192)
    args, backend = parser.parse_args(), open_backend("auto")
    demo, read, moments = open_checkpoint(Folder(DEMO)), from_disk(DEMO), {}
    text, calibration = (
        windows_for(demo, tokenizer_of(demo), path.read_text(), 2048, limit)
        for path, limit in ((args.text, args.max_tokens), (args.calibration, None))
    )
    model, entries = skeleton(demo, dtype=mx.float32, backend=backend)
    importance.measure(model, entries, read, calibration, moments.__setitem__)

    def write_ds4(path: Path, quantizers: dict[str, Quantizer], calibrated: bool) -> None:
        arrays = {}
        for entry in (entry for entry in entries if not entry.slot.path.startswith("mtp.")):
            slot, name = entry.slot, type_of(entry.slot)
            values = entry.read(read, require_now).dequantize()
            weights = mx.ones((len(values), values.shape[-1]))
            if slot.routed and calibrated:
                squares = importance.diagonal(moments[importance.key_of(slot.path)])
                weights = mx.array(weights_of(squares))
            if slot.routed:
                pairs = zip(values, weights, strict=True)
                values = mx.stack([rounded(*pair, name, quantizers[name]) for pair in pairs])
            elif name in quantizers:
                values = rounded(values, weights[0], name, quantizers[name])
            arrays[f"{slot.path}.weight"] = values.astype(DTYPES.get(name, mx.float32))
        mx.save_safetensors(str(path / "model.safetensors"), arrays)
        shutil.copy(DEMO / "config.json", path)

    writers = {
        "ds4's": lambda path: write_ds4(path, QUANTIZERS, False),
        "ds4's, calibrated": lambda path: write_ds4(path, QUANTIZERS, True),
        "2 bits in 128s, calibrated": lambda p: convert(
            demo, p, Recipe(2, 128, calibration), backend
        ),
        "2 bits in 64s, calibrated": lambda p: convert(
            demo, p, Recipe(2, 64, calibration), backend
        ),
    }
    if args.library:
        theirs = {name: ggml.quantizer(args.library, name) for name in QUANTIZERS}
        writers["ds4's, calibrated, by llama.cpp"] = lambda path: write_ds4(path, theirs, True)
    print(f"{sum(map(len, calibration))} tokens of calibration")
    for label, write in writers.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            got = score(open_checkpoint(Folder(Path(folder))), demo, text, mx.float32, backend)
        print(
            f"{label:33}KL {got['kl_divergence']:.4f}, top-1 {got['top1_agreement']:.1%}, "
            f"perplexity {got['perplexity']:.1f} (the demo's is {got['reference_perplexity']:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
