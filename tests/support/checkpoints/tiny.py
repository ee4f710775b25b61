"""The smallest release-layout checkpoint with every kind of layer, and ways to rewrite it."""

import json
import re
import struct

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .release import E2M1, E4M3, Tensor, make_checkpoint, write_safetensors

CONFIG = {
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "eos_token_id": 1,
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128, 0],
    "num_attention_heads": 2,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 2,
    "index_head_dim": 64,
    "index_topk": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "hc_mult": 4,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
DSPARK = {
    "compress_ratios": [0, 4, 128, 0, 0],
    "dspark_block_size": 5,
    "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": 16,
}
INDEX = "model.safetensors.index.json"
TOKENS = [[(7 * n * n + 3) % 32 for n in range(24)]]

_NUMPY = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "U32": "<u4"}


def tokenizer_spec():
    """One token a byte, and one merge."""
    special = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return json.loads(tokenizer.to_str())


def make(folder, seed=0, **changes):
    make_checkpoint(CONFIG | changes, seed, folder)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_spec()))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read(folder):
    """Every tensor, parsed without the code under test."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                array = np.frombuffer(data[start:][first:last], _NUMPY.get(entry["dtype"], "u1"))
                tensors[name] = Tensor(name, entry["dtype"], array.reshape(entry["shape"]))
    return tensors


def write(folder, tensors, config=CONFIG):
    """One file and no index."""
    folder.mkdir(exist_ok=True)
    write_safetensors(folder / "model.safetensors", list(tensors))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def values(tensors):
    """The release's tensors decoded to float32 by its own rules, with the experts stacked."""
    found = {}
    for name, kind, data in tensors.values():
        if kind == "F8_E8M0":
            continue
        if kind in ("F8_E4M3", "I8"):
            if kind == "I8":
                codes = np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)
                data = E2M1[codes & 7] * np.where(codes & 8, -1, 1)
            else:
                data = E4M3[data & 127] * np.where(data & 128, -1, 1)
            scales = np.exp2(tensors[name.removesuffix("weight") + "scale"].data - 127.0)
            tile = np.ones([a // b for a, b in zip(data.shape, scales.shape, strict=True)])
            data = data * np.kron(scales, tile)
        elif kind == "BF16":
            data = (data.astype("<u4") << 16).view("<f4")
        found[name] = data if kind == "I64" else data.astype("<f4")
    for name in [name for name in found if ".experts.0." in name]:
        numbered = [name.replace(".0.w", f".{n}.w") for n in range(CONFIG["n_routed_experts"])]
        found[name.replace(".0.w", ".w")] = np.stack([found.pop(each) for each in numbered])
    return found


def tensor_of(name, array):
    array = mx.array(array) if getattr(array, "dtype", None) != np.int64 else array
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        return Tensor(name, "BF16", np.array(array.view(mx.uint16)))
    data = np.array(array)
    kinds = {np.dtype(v): k for k, v in _NUMPY.items()} | {np.dtype("u1"): "U8"}
    return Tensor(name, kinds[data.dtype], data)


def renamed(name, rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def logits(model):
    return np.array(model(mx.array(TOKENS)))


def same_parameters(model, other):
    ours, theirs = (dict(tree_flatten(m.parameters())) for m in (model, other))
    return ours.keys() == theirs.keys() and all(
        ours[key].dtype == theirs[key].dtype and mx.array_equal(ours[key], theirs[key])
        for key in ours
    )
