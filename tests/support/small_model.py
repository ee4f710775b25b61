"""Dense float32 models with one layer of each kind, small enough for thousands of calls."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from dsv4_mlx.backend import Backend, Target, tuning
from dsv4_mlx.bench.random import random_ngrams
from dsv4_mlx.models.registry import make_model, read_config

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


# A short window, so that short prompts are longer than the decoder's reach of 3 * 23 + 1 tokens.
SETTINGS_41 = SETTINGS | {
    "model_type": "deepseek_v41",
    "num_hidden_layers": 5,
    "sliding_window": 24,
    "compress_ratios": [2, 2, 1, 1, 1],
    "kv_source_layer_ids": [0, 2],
    "index_source_layer_ids": [0, 2, 4],
    "candidate_source_layer_id": 2,
    "candidate_topk_blocks": 8,
    "candidate_block_size": 8,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [1000],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_compressed_vocab_size": 50,
}


class References(Backend):
    """Takes the decisions of a GPU backend, compiling included, but runs the references."""

    def __init__(self):
        super().__init__(Target("cuda", tuning.CUDA))

    def run(self, op, *args):
        return op.reference(*args)


def one_layer_model(**settings):
    """For tests of what surrounds the model. Its layer compresses, and has an indexer."""
    return small_model(num_hidden_layers=1, compress_ratios=[4], **settings)


def small_model_41(round_trips=False, dtype=mx.float32, **settings):
    return small_model(round_trips, dtype, **SETTINGS_41 | settings)


def small_model(round_trips=False, dtype=mx.float32, mtp=False, **settings):
    config = read_config(SETTINGS | settings)
    model = make_model(config, round_trips=round_trips, dtype=dtype, mtp=mtp)
    model.ngrams = random_ngrams(config)
    random = np.random.RandomState(0)
    weights = []
    for name, array in sorted(tree_flatten(model.parameters())):
        values = random.standard_normal(array.shape).astype(np.float32)
        if name.endswith("tid2eid"):
            values = values.argsort(axis=1).astype(np.int32)
        elif array.ndim == 1:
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
