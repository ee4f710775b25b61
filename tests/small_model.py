"""A dense float32 model with one layer of each kind, small enough for thousands of calls."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from dsv4_mlx.config import Config
from dsv4_mlx.models import Model

SETTINGS = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "compress_ratios": [4, 128, 0],
    "num_attention_heads": 2,
    "head_dim": 128,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 64,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "num_hash_layers": 0,
    "hc_sinkhorn_iters": 2,
}


def small_model(round_trips=False, dtype=mx.float32, **settings):
    model = Model(Config.from_dict(SETTINGS | settings), round_trips=round_trips, dtype=dtype)
    random = np.random.RandomState(0)
    weights = []
    for name, array in sorted(tree_flatten(model.parameters())):
        values = random.standard_normal(array.shape).astype(np.float32)
        if array.ndim == 1:
            values = np.array(array) + 0.1 * values
        elif not name.endswith(("embed.weight", "ape")):
            values /= array.shape[-1] ** 0.5
        weights.append((name, mx.array(values)))
    return model.load_weights(weights).eval()


def some_tokens(count, seed=0):
    return np.random.RandomState(seed).randint(0, SETTINGS["vocab_size"], count).tolist()


def worst(got, want):
    """The largest relative error of any one token's vector."""
    got, want = np.array(got), np.array(want)
    assert got.shape == want.shape
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
