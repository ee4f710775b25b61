"""Random GGUF files with the names and types of published ones.

Golden logits are tied to the bytes of `make_golden`: any change to a name, a deviation or the order
of draws invalidates them. Headers are written by the `gguf` package, not by the code under test.
"""

import math
import os
import zlib
from typing import NamedTuple

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
POOL_BLOCKS = 262_139  # prime, so the repeats never line up with rows or experts
# Where a block keeps its float16 scale and, if it has one, the scale of its minimums.
SCALE_BYTES = {
    "Q8_0": (0,), "IQ2_XXS": (0,), "IQ2_XS": (0,), "IQ3_XXS": (0,), "Q6_K": (208,),
    "Q2_K": (80, 82), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q3_K": (108,), "Q4_0": (0,), "Q5_0": (0,),
    "Q4_1": (0, 2), "Q5_1": (0, 2), "IQ1_S": (0,), "IQ2_S": (0,), "IQ3_S": (0,), "IQ4_NL": (0,),
    "IQ4_XS": (0,), "IQ1_M": (),
}  # fmt: skip

KEYS = {
    "block_count": 6,
    "context_length": 1 << 20,
    "embedding_length": 256,
    "attention.compress_ratios": [0, 0, 4, 128, 4, 128, 0],
    "attention.compress_rope_freq_base": 160000.0,
    "attention.head_count": 8,
    "attention.head_count_kv": 1,
    "attention.indexer.head_count": 8,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 24,
    "attention.key_length": 512,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.output_group_count": 2,
    "attention.output_lora_rank": 128,
    "attention.q_lora_rank": 256,
    "attention.sliding_window": 128,
    "expert_count": 16,
    "expert_feed_forward_length": 256,
    "expert_gating_func": 4,
    "expert_used_count": 6,
    "expert_weights_scale": 1.5,
    "hash_layer_count": 3,
    "hyper_connection.count": 4,
    "rope.freq_base": 10000.0,
    "rope.scaling.factor": 16.0,
    "rope.scaling.original_context_length": 65536,
    "rope.scaling.type": "yarn",
    "swiglu_clamp_exp": [10.0] * 6,
}
METADATA = {"general.architecture": "deepseek4"} | {f"deepseek4.{k}": v for k, v in KEYS.items()}

# A matrix takes the type of the first of these that is part of its name.
_DS4 = {"_fn": "F16", "compressor": "F16", "indexer": "F16", "_inp": "F16", "embd": "F16"}
RECIPES = {
    "ds4-q2": {"down_exps": "Q2_K", "_exps": "IQ2_XXS", **_DS4, "": "Q8_0"},
    "ds4-q4": {"_exps": "Q4_K", **_DS4, "": "Q8_0"},
    "llamacpp-mxfp4": {
        "_exps": "MXFP4", "_fn": "F32", "_ape": "F32", "compressor": "BF16", "_inp": "BF16",
        "proj": "BF16", "embd": "BF16", "output.": "BF16", "": "Q8_0",
    },
    "unsloth-q2": {
        "down_exps": "IQ3_XXS", "_exps": "IQ2_XS", "down_shexp": "Q6_K", "_shexp": "Q5_K",
        "_fn": "F32", "_ape": "F32", "proj": "F32", "_inp": "BF16", "q_a": "Q5_K", "embd": "Q5_K",
        "output.": "Q4_K", "": "Q8_0",
    },
}  # fmt: skip


class Listed(NamedTuple):
    name: str
    type: str
    shape: tuple
    """Innermost first, as GGUF lists it."""

    @property
    def nbytes(self):
        values, nbytes = gguf.GGML_QUANT_SIZES[Type[self.type]]
        return math.prod(self.shape) // values * nbytes


def _layer(number, vocab):
    ratio = KEYS["attention.compress_ratios"][number]
    shapes = {
        "attn_norm": (256,), "attn_q_a": (256, 256), "attn_q_a_norm": (256,),
        "attn_q_b": (256, 4096), "attn_kv": (256, 512), "attn_kv_a_norm": (512,),
        "attn_sinks": (8,), "attn_output_a": (2048, 256), "attn_output_b": (256, 256),
        "ffn_norm": (256,), "ffn_gate_inp": (256, 16),
    }  # fmt: skip
    for side in ("attn", "ffn"):
        shapes |= {f"hc_{side}_fn": (1024, 24), f"hc_{side}_base": (24,), f"hc_{side}_scale": (3,)}
    for part in ("gate", "up", "down"):
        shapes |= {f"ffn_{part}_exps": (256, 256, 16), f"ffn_{part}_shexp": (256, 256)}
    for owner, width in {0: {}, 128: {"attn": 512}, 4: {"attn": 512, "indexer": 128}}[
        ratio
    ].items():
        wide = width * (2 if ratio == 4 else 1)
        parts = {"ape": (wide, ratio), "kv": (256, wide), "gate": (256, wide), "norm": (width,)}
        shapes |= {f"{owner}_compressor_{part}": shape for part, shape in parts.items()}
    if ratio == 4:
        shapes |= {"indexer.attn_q_b": (256, 1024), "indexer.proj": (256, 8)}
    if number < 3:
        shapes["ffn_gate_tid2eid"] = (6, vocab)
    named = {f"blk.{number}.{name}.weight": shape for name, shape in shapes.items()}
    return named | ({f"blk.{number}.exp_probs_b.bias": (16,)} if number >= 3 else {})


def listing(recipe, vocab=129280, layers=6):
    ends = {
        "token_embd": (256, vocab), "output": (256, vocab), "output_norm": (256,),
        "output_hc_fn": (1024, 4), "output_hc_base": (4,), "output_hc_scale": (1,),
    }  # fmt: skip
    shapes = {f"{name}.weight": shape for name, shape in ends.items()}
    for number in range(layers):
        shapes |= _layer(number, vocab)
    types = {"tid2eid": "I32"} | RECIPES[recipe]
    return [
        Listed(name, next(t for part, t in types.items() if part in name), shape)
        if len(shape) > 1
        else Listed(name, "F32", shape)
        for name, shape in shapes.items()
    ]


def random_blocks(rng, kind, count, std):
    """Valid blocks whose values have about mean 0 and deviation `std`."""
    blocks = rng.randint(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(std / 3))
        return blocks
    if kind == Type.NVFP4:
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(rng.uniform(0.2, 0.5, (count, 4)) * std)
        return blocks

    def scaled(part, *scales):
        if kind == Type.IQ1_M:
            nibbles = np.float16(scales[0]).view(np.uint16) >> np.arange(0, 16, 4) & 15
            part[:, 49::2] = part[:, 49::2] & 15 | nibbles << 4
        for at, scale in zip(SCALE_BYTES[kind.name], scales, strict=False):
            part[:, at : at + 2] = np.array([scale], np.float16).view(np.uint8)
        return part

    def sample(*scales):
        return gguf.dequantize(scaled(blocks[:256].copy(), *scales), kind)

    minimum = -sample(1, 0).mean() / sample(0, 1).mean() if len(SCALE_BYTES[kind.name]) > 1 else 0
    scale = std / sample(1, minimum).std()
    return scaled(blocks, scale, scale * minimum)


def _pool(tensor, seed):
    """The bytes that a tensor repeats until it is full."""
    name, kind, shape, experts = tensor.name, Type[tensor.type], tensor.shape, KEYS["expert_count"]
    rng = np.random.RandomState((zlib.crc32(name.encode()) + seed) % 2**32)
    if kind == Type.I32:
        steps = np.arange(shape[0]) * (experts // shape[0])
        return ((rng.randint(0, experts, (shape[1], 1)) + steps) % experts).astype(np.int32)
    std = 1.0 if "token_embd" in name else shape[0] ** -0.5 if len(shape) > 1 else 0.05
    count = min(math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0], POOL_BLOCKS)
    if kind not in (Type.F32, Type.F16, Type.BF16):
        return random_blocks(rng, kind, count, std)
    values = rng.standard_normal(count) * std + ("norm" in name or "_scale" in name)
    return gguf.quantize(values.astype(np.float32), kind)


def write(path, metadata, tensors, seed=None, data=None):
    """Without a seed the data is a hole: a sparse file of zeros. `data` has arrays by name."""
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for t in tensors:
        writer.add_tensor_info(t.name, t.shape[::-1], np.dtype("f4"), t.nbytes, Type[t.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    end = path.stat().st_size
    with path.open("r+b") as file:
        for tensor in tensors:
            file.seek(start := -(-end // 32) * 32)
            end = start + tensor.nbytes
            if seed is not None:
                given = (data or {}).get(tensor.name)
                pool = (_pool(tensor, seed) if given is None else given).tobytes()
                for done in range(0, tensor.nbytes, len(pool)):
                    file.write(pool[: tensor.nbytes - done])
    os.truncate(path, end)
    return path


def write_split(stem, metadata, tensors, seed=None):
    """Three parts as llama.cpp writes them: the first has the metadata and no tensors."""
    paths = []
    for n, part in enumerate([[], tensors[::2], tensors[1::2]]):
        split = {"split.no": n, "split.count": 3, "split.tensors.count": len(tensors)}
        path = stem.with_name(f"{stem.name}-{n + 1:05d}-of-00003.gguf")
        paths.append(write(path, ({} if n else metadata) | split, part, seed))
    return paths


def tokenizer_keys(spec):
    """What llama.cpp's converter makes of a tokenizer.json."""
    tokens = {n: (text, 1) for text, n in spec["model"]["vocab"].items()}
    tokens |= {t["id"]: (t["content"], 3 if t["special"] else 4) for t in spec["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": "joyai-llm",
        "tokens": [tokens[n][0] for n in sorted(tokens)],
        "token_type": [tokens[n][1] for n in sorted(tokens)],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def make_golden(recipe, seed, path):
    return write(path, METADATA, listing(recipe), seed)


def small(vocab=320):
    """The metadata and listing of a model of one layer."""
    return METADATA | {"deepseek4.block_count": 1}, listing("ds4-q2", vocab, layers=1)
