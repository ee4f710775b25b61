"""The demo's config, its starting weights, and the type in which each weight is released."""

import re
from dataclasses import replace

import mlx.core as mx
from mlx.utils import tree_flatten

from dsv4_mlx.backend import Backend
from dsv4_mlx.cache import LayerCache, Step
from dsv4_mlx.config import Config
from dsv4_mlx.formats.rows import E2M1, E4M3
from dsv4_mlx.layers.linear import look_up, project
from dsv4_mlx.models import Model
from dsv4_mlx.models.registry import make_model

TILE = 128
FORMATS = {"fp8": replace(E4M3, run=TILE * TILE), "fp4": replace(E2M1, floor=1e-12)}

# The layer kinds are those of Flash's first six layers, then the MTP head's.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "attention_bias": False,
    "bos_token_id": 0,
    "compress_ratios": [0, 0, 4, 128, 4, 128, 0],
    "compress_rope_theta": 160000,
    "eos_token_id": 1,
    "expert_dtype": "fp4",
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 128,
    "index_head_dim": 128,
    "index_n_heads": 8,
    "index_topk": 32,
    "max_position_embeddings": 1048576,
    "model_type": "deepseek_v4",
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 8,
    "num_experts_per_tok": 6,
    "num_hash_layers": 2,
    "num_hidden_layers": 6,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [TILE, TILE],
    },
    "rms_norm_eps": 1e-6,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "vocab_size": 2048,
}


def storage_of(name: str) -> str:
    if ".experts." in name:
        return "fp4"
    if re.search(r"attn\.w|indexer\.wq_b|shared_experts|\.[eh]_proj", name):
        return "fp8"
    if name.endswith("tid2eid"):
        return "I64"
    return "BF16" if name.endswith(".weight") else "F32"


def to_runs(matrix: mx.array, storage: str) -> mx.array:
    """`[runs, values]`, where the values of a run share a scale."""
    if storage == "fp8":
        matrix = matrix.reshape(-1, TILE, matrix.shape[-1] // TILE, TILE).swapaxes(1, 2)
    return matrix.reshape(-1, FORMATS[storage].run)


def from_runs(runs: mx.array, storage: str, shape: tuple[int, ...]) -> mx.array:
    if storage == "fp8":
        runs = runs.reshape(-1, shape[-1] // TILE, TILE, TILE).swapaxes(1, 2)
    return runs.reshape(shape)


def new_model() -> Model:
    model = make_model(Config.from_dict(CONFIG), mtp=True)
    model.load_weights([(n, _initial(n, w)) for n, w in tree_flatten(model.parameters())])
    return model


def _initial(name: str, default: mx.array) -> mx.array:
    shape, copies = default.shape, CONFIG["hc_mult"]
    if name.endswith("tid2eid"):
        order = mx.argsort(mx.random.uniform(shape=(shape[0], CONFIG["n_routed_experts"])))
        return mx.contiguous(order[:, : shape[1]].astype(mx.int32))
    if name.endswith(".scale"):
        return 0.2 * default
    if name.endswith(".base"):
        # The streams start as copies, so noise must tell them apart. Each mostly keeps itself.
        keep = mx.pad(2 * mx.eye(copies).flatten(), (2 * copies, 0))
        return 0.5 * mx.random.normal(shape) + keep[: shape[0]]
    if name == "embed.weight":
        return 0.5 * mx.random.normal(shape)
    if default.ndim == 1 or name.endswith(".ape"):
        return default
    gain = 0.3 if re.search(r"(wo_b|w2|head|gate)\.weight", name) else 1.0
    return gain * shape[-1] ** -0.5 * mx.random.normal(shape)


def draft_logits(model: Model, streams: mx.array, following: mx.array, step: Step) -> mx.array:
    """The trunk's final streams at t, and the tokens t+1 -> the MTP head's logits for t+2."""
    (head,) = model.mtp
    cache = LayerCache(model.layout(head).differentiable())
    cache.reserve(*following.shape)
    x = head.predict(streams, look_up(model.embed, following, model.dtype), step, cache)
    return project(Backend(), x, precise=[model.head])[0]


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    right = mx.take_along_axis(logits, targets[..., None], axis=-1)
    return (mx.logsumexp(logits, axis=-1, keepdims=True) - right).mean()
