"""Write a random-weight DeepSeek V4 checkpoint in the official release layout.

Usage: python tests/support/checkpoints/release.py CONFIG.json SEED OUT_DIR

Values come from a uniform generator and exactly rounded arithmetic only, so the
bytes do not depend on a maths library. Golden logits are tied to these bytes:
any change to a name, a gain or the order of draws invalidates them.
"""

from __future__ import annotations

import argparse
import json
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Floats = NDArray[np.float64]

FP8_BLOCK = 128
FP4_BLOCK = 32
E8M0_BIAS = 127
SHARDS = 2

# Magnitudes of the codes without their sign bit, in code order.
E2M1 = np.array([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
E4M3 = np.array([math.ldexp(c % 8 + (8 if c >= 8 else 0), max(c // 8, 1) - 10) for c in range(127)])


class Spec(NamedTuple):
    """One parameter. `kind` is fp8, fp4, BF16, F32 or hash."""

    name: str
    kind: str
    shape: tuple[int, ...]
    std: float = 1.0
    mean: float = 0.0


class Tensor(NamedTuple):
    name: str
    dtype: str
    data: NDArray[Any]


def linear(name: str, kind: str, rows: int, cols: int, gain: float = 1.0) -> Spec:
    """A matrix that maps unit-variance inputs to outputs of about `gain`."""
    return Spec(f"{name}.weight", kind, (rows, cols), gain / math.sqrt(cols))


def norm(name: str, size: int, gain: float = 1.0) -> Spec:
    return Spec(f"{name}.weight", "BF16", (size,), 0.2 * gain, gain)


def hyper(name: str, cfg: Config, head: bool = False) -> Iterator[Spec]:
    copies = cfg["hc_mult"]
    rows = copies if head else copies * (copies + 2)
    cols = copies * cfg["hidden_size"]
    yield Spec(f"{name}_fn", "F32", (rows, cols), 1 / math.sqrt(cols))
    yield Spec(f"{name}_base", "F32", (rows,), 1.0)
    yield Spec(f"{name}_scale", "F32", (1 if head else 3,), 0.2, 0.7)


def compressor(name: str, cfg: Config, ratio: int, size: int, gain: float) -> Iterator[Spec]:
    width = 2 * size if ratio == 4 else size
    yield Spec(f"{name}.ape", "F32", (ratio, width), 1.0)
    yield linear(f"{name}.wkv", "BF16", width, cfg["hidden_size"])
    yield linear(f"{name}.wgate", "BF16", width, cfg["hidden_size"])
    yield norm(f"{name}.norm", size, gain)


def attention(name: str, cfg: Config, ratio: int) -> Iterator[Spec]:
    hidden, heads, size = cfg["hidden_size"], cfg["num_attention_heads"], cfg["head_dim"]
    q_rank, groups = cfg["q_lora_rank"], cfg["o_groups"]
    o_width = groups * cfg["o_lora_rank"]
    # Sinks are large enough to compete with a full window.
    yield Spec(f"{name}.attn_sink", "F32", (heads,), 1.5, 3.0)
    yield linear(f"{name}.wq_a", "fp8", q_rank, hidden, 2.0)
    yield norm(f"{name}.q_norm", q_rank)
    yield linear(f"{name}.wq_b", "fp8", heads * size, q_rank, 2.0)
    yield linear(f"{name}.wkv", "fp8", size, hidden, 2.0)
    yield norm(f"{name}.kv_norm", size)
    yield linear(f"{name}.wo_a", "fp8", o_width, heads * size // groups)
    # With a larger gain, one flipped FP8 rounding in a KV row snowballs through the
    # layers until two correct implementations differ by several percent.
    yield linear(f"{name}.wo_b", "fp8", hidden, o_width, 0.2)
    if ratio:
        # Compressed rows are few, so they get a larger norm to stay visible.
        yield from compressor(f"{name}.compressor", cfg, ratio, size, 1.2)
    if ratio == 4:
        heads, size = cfg["index_n_heads"], cfg["index_head_dim"]
        yield linear(f"{name}.indexer.wq_b", "fp8", heads * size, q_rank)
        yield linear(f"{name}.indexer.weights_proj", "BF16", heads, hidden)
        yield from compressor(f"{name}.indexer.compressor", cfg, ratio, size, 1.0)


def expert(name: str, cfg: Config, kind: str) -> Iterator[Spec]:
    hidden, inner = cfg["hidden_size"], cfg["moe_intermediate_size"]
    # A gain of 5 sends a few percent of the values past a SwiGLU limit of 10.
    yield linear(f"{name}.w1", kind, inner, hidden, 5.0)
    yield linear(f"{name}.w2", kind, hidden, inner, 0.02)
    yield linear(f"{name}.w3", kind, inner, hidden, 5.0)


def block(name: str, cfg: Config, index: int) -> Iterator[Spec]:
    hidden, experts = cfg["hidden_size"], cfg["n_routed_experts"]
    yield from hyper(f"{name}.hc_attn", cfg)
    yield norm(f"{name}.attn_norm", hidden)
    yield from attention(f"{name}.attn", cfg, cfg["compress_ratios"][index])
    yield from hyper(f"{name}.hc_ffn", cfg)
    yield norm(f"{name}.ffn_norm", hidden)
    yield linear(f"{name}.ffn.gate", "BF16", experts, hidden, 1.5)
    if index < cfg["num_hash_layers"]:
        shape = (cfg["vocab_size"], cfg["num_experts_per_tok"])
        yield Spec(f"{name}.ffn.gate.tid2eid", "hash", shape)
    else:
        yield Spec(f"{name}.ffn.gate.bias", "F32", (experts,), 0.2)
    yield from expert(f"{name}.ffn.shared_experts", cfg, "fp8")
    for number in range(experts):
        yield from expert(f"{name}.ffn.experts.{number}", cfg, "fp4")


def draft_blocks(cfg: Config) -> Iterator[Spec]:
    """The `mtp.*` tensors: DSpark stages if the config has them, else MTP blocks."""
    hidden, layers = cfg["hidden_size"], cfg["num_hidden_layers"]
    dspark = bool(cfg.get("dspark_block_size"))
    # DSpark configs keep num_nextn_predict_layers at 1 whatever the stage count.
    stages = len(cfg["compress_ratios"]) - layers
    for stage in range(stages):
        name = f"mtp.{stage}"
        yield from block(name, cfg, layers + stage)
        if not dspark:
            for side in "eh":
                yield norm(f"{name}.{side}norm", hidden)
                yield linear(f"{name}.{side}_proj", "fp8", hidden, hidden, 0.7)
        if dspark and stage == 0:
            taps = len(cfg["dspark_target_layer_ids"])
            yield linear(f"{name}.main_proj", "fp8", hidden, taps * hidden)
            yield norm(f"{name}.main_norm", hidden)
        if not dspark or stage == stages - 1:
            yield from hyper(f"{name}.hc_head", cfg, head=True)
            yield norm(f"{name}.norm", hidden)
        if dspark and stage == stages - 1:
            vocab, rank = cfg["vocab_size"], cfg["dspark_markov_rank"]
            yield Spec(f"{name}.markov_head.markov_w1.weight", "BF16", (vocab, rank))
            yield linear(f"{name}.markov_head.markov_w2", "BF16", vocab, rank)
            yield linear(f"{name}.confidence_head.proj", "BF16", 1, hidden + rank)


def layout(cfg: Config) -> Iterator[Spec]:
    vocab, hidden = cfg["vocab_size"], cfg["hidden_size"]
    yield Spec("embed.weight", "BF16", (vocab, hidden))
    for index in range(cfg["num_hidden_layers"]):
        yield from block(f"layers.{index}", cfg, index)
    yield from hyper("hc_head", cfg, head=True)
    yield norm("norm", hidden)
    yield linear("head", "BF16", vocab, hidden, 2.0)
    yield from draft_blocks(cfg)


def bell(rng: np.random.RandomState, shape: tuple[int, ...]) -> Floats:
    """Zero mean, unit variance, bounded by 3: a sum of three uniforms."""
    a, b, c = rng.random_sample((3, *shape))
    return 2.0 * (a + b + c) - 3.0


def quantise(
    rng: np.random.RandomState, spec: Spec, tile: tuple[int, int], grid: Floats, sign_bit: int
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Draw a matrix and return its codes and one E8M0 scale per tile."""
    rows, cols = spec.shape
    if rows % tile[0] or cols % tile[1]:
        raise ValueError(f"{spec.name}: shape {spec.shape} is not a multiple of {tile}")
    shape = (rows // tile[0], tile[0], cols // tile[1], tile[1])
    # Tiles differ in size, so a scale applied to the wrong tile shows.
    spread = 0.4 + 1.1 * rng.random_sample((shape[0], 1, shape[2], 1))
    values = bell(rng, shape) * spread * spec.std
    _, exponent = np.frexp(np.abs(values).max(axis=(1, 3), keepdims=True) / grid[-1])
    codes = np.searchsorted((grid[1:] + grid[:-1]) / 2, np.ldexp(np.abs(values), -exponent))
    codes = codes + sign_bit * (values < 0)
    scales = exponent[:, 0, :, 0] + E8M0_BIAS
    return codes.reshape(rows, cols).astype(np.uint8), scales.astype(np.uint8)


def draw(spec: Spec, cfg: Config, seed: int) -> Iterator[Tensor]:
    rng = np.random.RandomState([seed, zlib.crc32(spec.name.encode())])
    scale_name = spec.name.removesuffix("weight") + "scale"
    if spec.kind == "fp8":
        codes, scales = quantise(rng, spec, (FP8_BLOCK, FP8_BLOCK), E4M3, 0x80)
        yield Tensor(spec.name, "F8_E4M3", codes)
        yield Tensor(scale_name, "F8_E8M0", scales)
    elif spec.kind == "fp4":
        codes, scales = quantise(rng, spec, (1, FP4_BLOCK), E2M1, 0x8)
        # The even column goes in the low nibble.
        yield Tensor(spec.name, "I8", codes[:, 0::2] | (codes[:, 1::2] << 4))
        yield Tensor(scale_name, "F8_E8M0", scales)
    elif spec.kind == "hash":
        keys = rng.random_sample((spec.shape[0], cfg["n_routed_experts"]))
        distinct = np.argsort(keys, axis=1, kind="stable")[:, : spec.shape[1]]
        yield Tensor(spec.name, "I64", distinct.astype("<i8"))
    else:
        values = (bell(rng, spec.shape) * spec.std + spec.mean).astype("<f4")
        if spec.kind == "BF16":
            yield Tensor(spec.name, "BF16", (values.view("<u4") >> 16).astype("<u2"))
        else:
            yield Tensor(spec.name, "F32", values)


def write_safetensors(path: Path, tensors: list[Tensor]) -> None:
    # Widest elements first keeps every tensor aligned.
    ordered = sorted(tensors, key=lambda t: (-t.data.itemsize, t.name))
    header: dict[str, Any] = {}
    offset = 0
    for name, dtype, data in ordered:
        span = [offset, offset + data.nbytes]
        header[name] = {"dtype": dtype, "shape": list(data.shape), "data_offsets": span}
        offset += data.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in ordered:
            file.write(tensor.data.tobytes())


def make_checkpoint(cfg: Config, seed: int, out: Path) -> None:
    if cfg.get("expert_dtype") != "fp4":
        raise ValueError('only checkpoints with "expert_dtype": "fp4" can be written')
    out.mkdir(parents=True, exist_ok=True)
    specs = list(layout(cfg))
    weight_map: dict[str, str] = {}
    total = 0
    for shard in range(SHARDS):
        part = specs[shard * len(specs) // SHARDS : (shard + 1) * len(specs) // SHARDS]
        tensors = [tensor for spec in part for tensor in draw(spec, cfg, seed)]
        filename = f"model-{shard + 1:05d}-of-{SHARDS:05d}.safetensors"
        write_safetensors(out / filename, tensors)
        weight_map.update((tensor.name, filename) for tensor in tensors)
        total += sum(tensor.data.nbytes for tensor in tensors)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    (out / "config.json").write_text(json.dumps(cfg, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a random DeepSeek V4 checkpoint.")
    parser.add_argument("config", type=Path, help="config.json in the Hugging Face form")
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    make_checkpoint(json.loads(args.config.read_text()), args.seed, args.out_dir)


if __name__ == "__main__":
    main()
