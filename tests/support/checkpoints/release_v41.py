"""Write a random-weight DeepSeek V4.1 checkpoint in the Hugging Face release layout.

Usage: python tests/support/checkpoints/release_v41.py CONFIG.json SEED OUT_DIR

Each tensor depends only on the seed, its name and the config. Magnitudes are
chosen so that every part of the model visibly moves the logits.
"""

from __future__ import annotations

import argparse
import json
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Config = dict[str, Any]
Array = NDArray[Any]
# "fp8" has one scale per 32x32 tile; "fp8_rows" and "fp4" one per 32 values of a row.
Storage = Literal["bf16", "f32", "fp8", "fp8_rows", "fp4"]

BLOCK = 32
LEADING_SPECIALS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>")
TRAILING_SPECIALS = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")
NOISE_TOKEN = "<｜noise｜>"
IMAGE_TOKEN = "<｜deepseek_image｜>"
# Spellings that Engram's normalisation must merge, or must keep apart.
WORDS = (
    " the", "the", " The", "THE", "  ", "\n\n", " \t", "é", "É", "\uff41", "ﬁ", "fi", "²",
    "\u0301", "中", "ß", " and", "and", "And", " of", "of", " in", "In", " café", "cafe",
    " to", "To", " is", "IS", " that", "That", " for", "For", " with", "With", " not",
    "Not", " model", "Model", " token", "Token", " layer", "Layer", " cache", "Cache",
    " expert", "Expert", " window", "Window", " image", "Image", " stream", "Stream",
    " memory", "Memory", " index", "Index", " block", "Block", " value", "Value",
    " query", "Query", " table", "Table", " draft", "Draft", " group", "Group",
    " number", "Number", " vector", "Vector", " history", "History", " journey",
)  # fmt: skip


@dataclass(frozen=True)
class Param:
    """One logical tensor, drawn from a normal distribution."""

    name: str
    shape: tuple[int, ...]
    storage: Storage
    std: float
    mean: float = 0.0


def linear(name: str, rows: int, cols: int, storage: Storage, gain: float = 1.0) -> Param:
    return Param(f"{name}.weight", (rows, cols), storage, gain / math.sqrt(cols))


def norm(name: str, size: int, mean: float = 1.0) -> Param:
    return Param(f"{name}.weight", (size,), "bf16", 0.2 * mean, mean)


def expert(name: str, text: Config, storage: Storage) -> Iterator[Param]:
    dim, inner = text["hidden_size"], text["moe_intermediate_size"]
    gain = text["swiglu_limit"] / 2  # the clamp sits two deviations out
    yield linear(f"{name}.w1", inner, dim, storage, gain)
    yield linear(f"{name}.w2", dim, inner, storage, 0.5 / gain**2)
    yield linear(f"{name}.w3", inner, dim, storage, gain)


def block(name: str, config: Config, experts: int) -> Iterator[Param]:
    """What backbone and draft layers have in common."""
    text = config["text_config"]
    dim, head_dim, rank = text["hidden_size"], text["head_dim"], text["q_lora_rank"]
    heads, groups, streams = text["num_attention_heads"], text["o_groups"], text["hc_mult"]
    grouped, mixes = groups * text["o_lora_rank"], streams * (streams + 2)
    for part in ("attn", "ffn"):
        yield norm(f"{name}.{part}_norm", dim)
        yield Param(f"{name}.hc_{part}_fn", (mixes, streams * dim), "f32", (streams * dim) ** -0.5)
        yield Param(f"{name}.hc_{part}_base", (mixes,), "f32", 1.5)
        yield Param(f"{name}.hc_{part}_scale", (3,), "f32", 0.15, 0.6)
    yield Param(f"{name}.attn.attn_sink", (heads,), "f32", 1.0, 4.5)
    yield linear(f"{name}.attn.wq_a", rank, dim, "fp8")
    yield norm(f"{name}.attn.q_norm", rank)
    yield linear(f"{name}.attn.wq_b", heads * head_dim, rank, "fp8", 1.3)
    yield linear(f"{name}.attn.wkv", head_dim, dim, "fp8")
    yield norm(f"{name}.attn.kv_norm", head_dim)
    yield linear(f"{name}.attn.wo_a", grouped, heads * head_dim // groups, "fp8")
    yield linear(f"{name}.attn.wo_b", dim, grouped, "fp8")
    yield linear(f"{name}.ffn.gate", experts, dim, "bf16")
    yield Param(f"{name}.ffn.gate.bias", (experts,), "f32", 0.2)
    if "vision_config" in config:
        yield Param(f"{name}.ffn.gate.bias_vl", (experts,), "f32", 0.2)
    yield from expert(f"{name}.ffn.shared_experts", text, "fp8")
    for index in range(experts):
        yield from expert(f"{name}.ffn.experts.{index}", text, "fp4")


def backbone_layer(layer: int, config: Config) -> Iterator[Param]:
    text = config["text_config"]
    dim, head_dim, key_dim = text["hidden_size"], text["head_dim"], text["index_head_dim"]
    attn = f"layers.{layer}.attn"
    yield from block(f"layers.{layer}", config, text["n_routed_experts"])
    if layer in text["kv_source_layer_ids"]:
        yield linear(f"{attn}.compressor.wkv", head_dim, dim, "bf16")
        if text["compress_ratios"][layer] > 1:
            yield linear(f"{attn}.compressor.wgate", head_dim, dim, "bf16")
        yield norm(f"{attn}.compressor.norm", head_dim, 1.2)
        yield linear(f"{attn}.indexer.wk", key_dim, head_dim, "bf16")
        yield norm(f"{attn}.indexer.k_norm", key_dim)
    if layer in text["index_source_layer_ids"]:
        heads = text["index_n_heads"]
        yield linear(f"{attn}.indexer.wq_b", heads * key_dim, text["q_lora_rank"], "fp8")
        yield linear(f"{attn}.indexer.weights_proj", heads, dim, "bf16")


def engram(layer: int, rows: int, text: Config) -> Iterator[Param]:
    name = f"layers.{layer}.engram"
    dim, streams, width = text["hidden_size"], text["hc_mult"], text["engram_head_dim"]
    lookups = (text["engram_max_ngram_size"] - 1) * text["engram_n_heads"]
    yield Param(f"{name}.embed.weight", (rows, width), "fp8_rows", 1.0)
    yield linear(f"{name}.wkv", (streams + 1) * dim, lookups * width, "fp8")
    yield Param(f"{name}.q_weight", (streams, dim), "bf16", 0.4, 1.0)
    yield Param(f"{name}.k_weight", (streams, dim), "bf16", 0.4, 1.0)


def draft_layer(stage: int, config: Config) -> Iterator[Param]:
    text = config["text_config"]
    name, dim, rank = f"mtp.{stage}", text["hidden_size"], text["dspark_markov_rank"]
    yield from block(name, config, text["dspark_n_routed_experts"])
    if stage == 0:
        yield linear(f"{name}.main_proj", dim, dim * len(text["dspark_target_layer_ids"]), "fp8")
        yield norm(f"{name}.main_norm", dim)
    if stage == text["num_nextn_predict_layers"] - 1:
        yield norm(f"{name}.norm", dim)
        yield Param(f"{name}.markov_head.embed.weight", (text["vocab_size"], rank), "bf16", 1.0)
        yield linear(f"{name}.markov_head.head", text["vocab_size"], rank, "bf16")
        yield linear(f"{name}.confidence_head.proj", 1, dim + rank, "bf16")


def vision_tower(vision: Config, out_dim: int) -> Iterator[Param]:
    dim, inner = vision["hidden_size"], vision["intermediate_size"]

    def biased(name: str, rows: int, cols: int, gain: float = 1.0) -> Iterator[Param]:
        yield linear(name, rows, cols, "bf16", gain)
        yield Param(f"{name}.bias", (rows,), "bf16", 0.2)

    yield from biased("vision.patch_embed.proj", dim, 3 * vision["patch_size"] ** 2, 2.0)
    for index in range(vision["num_hidden_layers"]):
        name = f"vision.blocks.{index}"
        yield norm(f"{name}.norm1", dim)
        yield from biased(f"{name}.attn.wqkv", 3 * dim, dim, 1.3)
        yield from biased(f"{name}.attn.wo", dim, dim)
        yield norm(f"{name}.norm2", dim)
        yield linear(f"{name}.mlp.w1", 2 * inner, dim, "bf16")
        yield linear(f"{name}.mlp.w2", dim, inner, "bf16")
    yield norm("vision.norm", dim)
    yield from biased("aligner.w1", out_dim, dim * vision["downsample_ratio"] ** 2)
    yield from biased("aligner.w2", out_dim, out_dim, 1.5)


def shard_plan(config: Config) -> list[list[Param]]:
    """The tensors of each file, in the order of the release."""
    text = config["text_config"]
    dim, vocab = text["hidden_size"], text["vocab_size"]
    shards = [[Param("embed.weight", (vocab, dim), "bf16", 1.0)]]
    if "vision_config" in config:
        shards[0] += [Param(f"image_{k}", (dim,), "bf16", 1.0) for k in ("start", "end", "newline")]
        shards.insert(0, list(vision_tower(config["vision_config"], dim)))
    shards += [list(backbone_layer(i, config)) for i in range(text["num_hidden_layers"])]
    shards.append([norm("norm", dim), linear("head", vocab, dim, "bf16", 2.0)])
    shards += [list(draft_layer(i, config)) for i in range(text["num_nextn_predict_layers"])]
    tables = zip(text["engram_layer_ids"], text["engram_num_embeddings"], strict=True)
    return shards + [list(engram(layer, rows, text)) for layer, rows in tables]


def minifloat_grid(mantissa_bits: int, bias: int, count: int) -> Array:
    """The first `count` non-negative values of a small float format, by code."""
    exponent, mantissa = np.divmod(np.arange(count), 1 << mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
    return np.asarray(np.ldexp(significand, np.maximum(exponent, 1) - bias))


E4M3 = minifloat_grid(3, 7, 127)
E2M1 = minifloat_grid(1, 1, 8)


def quantize(values: Array, storage: Storage, rng: np.random.RandomState) -> tuple[Array, Array]:
    """Return the stored bytes and the E8M0 scale bytes of a matrix."""
    grid, sign_bit = (E2M1, 3) if storage == "fp4" else (E4M3, 7)
    height = BLOCK if storage == "fp8" else 1
    rows, cols = values.shape
    if rows % height or cols % BLOCK:
        raise ValueError(f"a {rows}x{cols} matrix does not divide into {height}x{BLOCK} blocks")
    tiles = values.reshape(rows // height, height, cols // BLOCK, BLOCK)
    # Uneven blocks, so that reading the wrong scale shows.
    tiles = tiles * rng.uniform(0.4, 1.5, (rows // height, 1, cols // BLOCK, 1))
    _, exponent = np.frexp(np.abs(tiles).max(axis=(1, 3), keepdims=True) / grid[-1])
    magnitude = np.searchsorted((grid[:-1] + grid[1:]) / 2, np.ldexp(np.abs(tiles), -exponent))
    codes = (magnitude + (tiles < 0) * (1 << sign_bit)).astype(np.uint8).reshape(rows, cols)
    if storage == "fp4":
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return codes, (exponent[:, 0, :, 0] + 127).astype(np.uint8)


def materialize(param: Param, seed: int) -> Iterator[tuple[str, str, Array]]:
    """Yield (name, safetensors dtype, raw array) for a tensor and its scale."""
    rng = np.random.RandomState([seed, zlib.crc32(param.name.encode())])
    values = param.mean + param.std * rng.standard_normal(param.shape)
    if param.storage == "f32":
        yield param.name, "F32", values.astype("<f4")
    elif param.storage == "bf16":
        yield param.name, "BF16", (values.astype("<f4").view("<u4") >> 16).astype("<u2")
    else:
        codes, scales = quantize(values, param.storage, rng)
        yield param.name, "I8" if param.storage == "fp4" else "F8_E4M3", codes
        yield param.name.removesuffix("weight") + "scale", "F8_E8M0", scales


def write_safetensors(path: Path, tensors: list[tuple[str, str, Array]]) -> None:
    ordered = sorted(tensors, key=lambda t: (-t[2].itemsize, t[0]))  # keeps data aligned
    header: Config = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, dtype, array in ordered:
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        offset = span[1]
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(array.tobytes() for _, _, array in ordered)


def make_tokenizer(vocab_size: int) -> Config:
    """A byte-level BPE: three specials, 256 bytes, word pieces, six more specials."""
    visible = [b for b in range(256) if 33 <= b <= 126 or (b >= 161 and b != 173)]
    hidden = [b for b in range(256) if b not in visible]
    symbol = {b: chr(b) for b in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}
    merges: dict[str, list[str]] = {}
    for word in WORDS:
        spelled = "".join(symbol[b] for b in word.encode())
        for end in range(2, len(spelled) + 1):
            merges.setdefault(spelled[:end], [spelled[: end - 1], spelled[end - 1]])
    head = [*LEADING_SPECIALS, *symbol.values()]
    tail = [*TRAILING_SPECIALS, NOISE_TOKEN, IMAGE_TOKEN]
    room = vocab_size - len(head) - len(tail)
    if not 0 <= room <= len(merges):
        smallest = len(head) + len(tail)
        raise ValueError(f"vocab_size must be from {smallest} to {smallest + len(merges)}")
    pieces = list(merges)[:room]
    ids = {token: index for index, token in enumerate(head + pieces + tail)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags}
            for token in (*LEADING_SPECIALS, *tail)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": [merges[p] for p in pieces]},
    }


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_checkpoint(config: Config, seed: int, out_dir: Path) -> None:
    # Comes first because it rejects a full-size config.
    tokenizer = make_tokenizer(config["text_config"]["vocab_size"])
    out_dir.mkdir(parents=True, exist_ok=True)
    shards = shard_plan(config)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, params in enumerate(shards, start=1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = [tensor for param in params for tensor in materialize(param, seed)]
        write_safetensors(out_dir / file_name, tensors)
        weight_map |= {name: file_name for name, _, _ in tensors}
        total_size += sum(array.nbytes for _, _, array in tensors)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(out_dir / "model.safetensors.index.json", index)
    write_json(out_dir / "config.json", config)
    write_json(out_dir / "tokenizer.json", tokenizer)
    bos, eos, pad = LEADING_SPECIALS
    settings = {"bos_token": bos, "eos_token": eos, "pad_token": pad}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(out_dir / "tokenizer_config.json", settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    write_checkpoint(json.loads(args.config.read_text(encoding="utf-8")), args.seed, args.out_dir)


if __name__ == "__main__":
    main()
