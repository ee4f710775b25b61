"""Small checkpoints whose experts are worth streaming, loaded both ways."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from checkpoints import gguf_files, release_v41, tiny
from small_model import worst

import dsv4_mlx

EXPERTS = 16
SETTINGS = {
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 128,
    "hc_sinkhorn_iters": 2,
}
EXPERT_BYTES = 3 * 128 * 128 * 17 // 32
"""Three FP4 matrices, with a scale for every 32 values."""
LAYER_BYTES = EXPERTS * EXPERT_BYTES


def release(folder, **changes):
    """Three layers, of which the first is hashed. A token uses two experts in each."""
    return tiny.make(folder, **SETTINGS | changes)


def release_41(folder):
    """The V4.1 golden's layers, with smaller heads and a short window."""
    config = json.loads(
        (Path(__file__).parents[1] / "goldens/v41/v41-text/config.json").read_text()
    )
    smaller = {"head_dim": 128, "num_attention_heads": 2, "index_n_heads": 2, "sliding_window": 24}
    config["text_config"] |= smaller | {"hc_sinkhorn_iters": 2, "hidden_size": 128}
    release_v41.write_checkpoint(config, 0, folder)
    return folder


def gguf(path, *types):
    """One layer for each pair of types: that of w1 and w3, and that of w2."""
    listed = gguf_files.listing("ds4-q2", 320, len(types))
    for n, tensor in enumerate(listed):
        if "_exps" in tensor.name:
            up, down = types[int(tensor.name.split(".")[1])]
            listed[n] = tensor._replace(type=down if "down" in tensor.name else up)
    metadata = gguf_files.METADATA | {"deepseek4.block_count": len(types)}
    return gguf_files.write(path, metadata, listed, seed=0)


def load_model(source, **options):
    """Without the roundings that would magnify a GPU's last bit."""
    return dsv4_mlx.load_model(source, **{"dtype": "float32", "round_trips": False} | options)


def load(folder, slots, **options):
    """A `release` with a pool of so many slots."""
    return load_model(folder, expert_cache_gb=(slots + 0.5) * EXPERT_BYTES / 1e9, **options)


def tokens(count, seed=0, batch=1):
    return mx.array(np.random.RandomState(seed).randint(2, 250, (batch, count)))


def read_in_turns(model, counts, batch=1):
    """The logits of calls of those lengths, all built before any is evaluated."""
    cache = model.make_cache()
    logits = [model(tokens(count, seed, batch), cache) for seed, count in enumerate(counts)]
    return np.array(mx.concatenate(logits, axis=1))


def same(got, want):
    """To the bit on the CPU. A GPU rounds compiled steps differently when they are cut up."""
    if mx.default_device().type == mx.cpu:
        return np.array_equal(got, want)
    return worst(got, want) < 1e-4
