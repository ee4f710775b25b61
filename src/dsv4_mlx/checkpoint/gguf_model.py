"""Reads a V4 or V4.1 GGUF, split or not, and turns its metadata into a config.

Two programs write such files: llama.cpp, and ds4, a C engine made for these models.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import numpy as np

from ..config import ROPE_DIMS, Config
from ..config.v4 import Yarn
from ..errors import Error
from . import llama_cpp
from .engram import GGUF_KEYS, engram_of
from .extras import readable_config
from .folder import Folder, halves_of, parse_json, parts_of
from .gguf_file import Header, read_header
from .tensors import Tensor

ARCHITECTURE = "deepseek4"
ARCHITECTURE_41 = "deepseek41"

_CONFIG_41 = f"{ARCHITECTURE_41}.config"
_ENGRAM_ENCODING = "e4m3_e8m0_32_row264"

# config.json's key -> the GGUF key, without its `deepseek4.` prefix.
_REQUIRED = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "compress_ratios": "attention.compress_ratios",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_hash_layers": "hash_layer_count",
    "routed_scaling_factor": "expert_weights_scale",
}
_OPTIONAL = {
    "vocab_size": "vocab_size",
    "sliding_window": "attention.sliding_window",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "max_position_embeddings": "context_length",
}
_YARN = {
    "type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Only these values are implemented. Gating function 4 is the square root of softplus.
_FIXED = {
    "attention.head_count_kv": 1,
    "rope.dimension_count": ROPE_DIMS,
    "expert_shared_count": 1,
    "expert_gating_func": 4,
    "expert_weights_norm": True,
}
DS4_DRAFTERS = ("deepseek4_mtp_support", "deepseek4-dspark", "deepseek41-dspark")
_ENCODERS = ("deepseek4-vision", "deepseek41-vision", "clip")


def read(folder: Folder, name: str) -> tuple[dict[str, Any], Config, list[Tensor]]:
    """The metadata, config and tensors of a file, or of the split set that it is part of."""
    headers = [read_header(folder, part) for part in parts_of(name)]
    _check_architecture(headers)
    tensors = [tensor for header in headers for tensor in header.tensors()]
    if halves_of(name):
        # Each half is made to be run by itself, so both may hold what lies outside the layers.
        tensors = list({tensor.name: tensor for tensor in tensors}.values())
    else:
        _check_parts(headers)
    first = headers[0]
    # ds4 and llama.cpp both write `deepseek41`, with different keys and Engram tensors.
    if _CONFIG_41 in first.metadata:
        config = _embedded_config(first)
    elif engram := engram_of(config := _config(first, tensors)):
        tensors = llama_cpp.with_tables(tensors, engram, first.label)
    return first.metadata, _as_pruned(config, tensors), tensors


def _as_pruned(config: Config, tensors: list[Tensor]) -> Config:
    """Count each layer's experts by its router, since pruning may leave the metadata as it was."""
    rows = {tensor.name: tensor.shape[0] for tensor in tensors}
    counts = [rows.get(f"blk.{n}.ffn_gate_inp.weight", 0) for n in range(config.num_hidden_layers)]
    if not config.num_experts_per_tok <= min(counts) <= max(counts) <= config.n_routed_experts:
        return config  # Matching the tensors will name the one at fault.
    uneven = tuple(counts) if len(set(counts)) > 1 else ()
    return replace(config, n_routed_experts=max(counts), experts_by_layer=uneven)


def _check_architecture(headers: list[Header]) -> None:
    first = headers[0]
    found = first.metadata.get("general.architecture")
    if found in (*DS4_DRAFTERS, "dflash"):
        raise Error(f"{first.label} holds only a drafter ({found}). Give the main model's file.")
    if found in _ENCODERS:
        raise Error(
            f"{first.label} holds only a vision encoder ({found}), and such files are not "
            "supported. Give the main model's file, which runs on text without it. For images, "
            "use V4.1 from safetensors."
        )
    later_part = found is None and first.metadata.get("split.no")
    if found not in (ARCHITECTURE, ARCHITECTURE_41) and not later_part:
        raise Error(
            f"{first.label} has architecture {found!r:.60}, not {ARCHITECTURE!r} or "
            f"{ARCHITECTURE_41!r}. Give a GGUF of DeepSeek V4 Flash, V4 Pro or V4.1 Flash."
        )
    for header in headers:
        if any("attn_kv_latent" in tensor.name for tensor in header.listed):
            raise Error(
                f"{header.label} comes from an early fork of llama.cpp, with its own tensor names "
                "(attn_kv_latent) and types (id 42, F8_E4M3_B128), and is not supported. "
                "Use a GGUF made for ds4 or for mainline llama.cpp."
            )


def _check_parts(headers: list[Header]) -> None:
    for index, header in enumerate(headers):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(headers)):
            raise Error(
                f"{header.label} has split.no = {number!r:.20} and split.count = {count!r:.20}, "
                "which its name does not match. Keep the parts in one folder under their "
                "original names, from NAME-00001-of-0000N.gguf on."
            )
    total = sum(len(header.listed) for header in headers)
    if (wanted := headers[0].metadata.get("split.tensors.count", total)) != total:
        raise Error(
            f"{headers[0].label} and its other parts hold {total} tensors, not {wanted!r:.20} "
            "(split.tensors.count). Download all the parts again, from one revision."
        )


def _embedded_config(header: Header) -> Config:
    """ds4 keeps the whole of V4.1's config.json under one key."""
    if (encoding := header.metadata.get(f"{GGUF_KEYS}encoding")) != _ENGRAM_ENCODING:
        raise Error(
            f"{header.label} has {GGUF_KEYS}encoding = {encoding!r:.40}, and only "
            f"{_ENGRAM_ENCODING!r} is supported. Use a V4.1 checkpoint from `dsv4 models`."
        )
    values = parse_json(str(header.metadata[_CONFIG_41]).encode(), f"The config in {header.label}")
    return readable_config(values, header.label)


def _config(header: Header, tensors: list[Tensor]) -> Config:
    architecture = header.metadata.get("general.architecture", ARCHITECTURE)
    prefix, is_41 = f"{architecture}.", architecture == ARCHITECTURE_41
    own = {k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)}

    def refusal(problem: str) -> Error:
        return Error(f"{header.label} {problem}. Use a GGUF made for ds4 or mainline llama.cpp.")

    def picked(keys: dict[str, str]) -> dict[str, Any]:
        return {ours: _as_decimal(own[theirs]) for ours, theirs in keys.items() if theirs in own}

    required = [*_REQUIRED.values(), *(llama_cpp.required_keys(tensors) if is_41 else ())]
    if missing := ", ".join(prefix + key for key in required if key not in own):
        # Forks of llama.cpp had V4.1 first, each with keys of its own.
        other = f"has a schema for {architecture} that is not supported: it " * is_41
        raise refusal(f"{other}lacks {missing}")
    for key, wanted in (_FIXED | {"attention.value_length": own["attention.key_length"]}).items():
        if own.get(key, wanted) != wanted:
            raise refusal(f"has {prefix}{key} = {own[key]!r:.40}, not {wanted!r:.40}")
    values = picked(_REQUIRED | _OPTIONAL)
    if is_41:
        values |= llama_cpp.config_values(own, header.label)
    if isinstance(counts := values["n_routed_experts"], list) and counts:
        values["n_routed_experts"] = max(counts)  # One for each layer.
    if own.get("rope.scaling.type", "none") != "none":
        values["rope_scaling"] = picked(_YARN)
    limits: set[Any] = set()
    for key in {"swiglu_clamp_exp", "swiglu_clamp_shexp"} & set(own):
        limits.update(own[key] if isinstance(own[key], list) else [own[key]])
    if len(limits) > 1:
        raise refusal(f"has {prefix}swiglu_clamp_exp limits that differ between layers or experts")
    values["swiglu_limit"] = _as_decimal(limits.pop()) if limits else None
    if "vocab_size" not in values:
        # llama.cpp leaves this key out.
        rows = [tensor.shape[0] for tensor in tensors if tensor.name == "token_embd.weight"]
        if not rows:
            raise refusal("lacks token_embd.weight")
        values["vocab_size"] = rows[0]
    return readable_config(values, header.label)


def _as_decimal(value: Any) -> Any:
    """A float32's shortest decimal form, so that 1e-6 gives the same config as it does in JSON."""
    return float(str(np.float32(value))) if type(value) is float and abs(value) < 1e38 else value


def keys_of(config: Config) -> dict[str, Any]:
    """The metadata that `read` makes this V4 config from, as ds4's files have it."""
    values = _typed_values(config)
    own = {key: values[ours] for ours, key in (_REQUIRED | _OPTIONAL).items()}
    if config.rope_scaling is not None:
        yarn = _typed_values(config.rope_scaling) | {"type": "yarn"}
        own |= {key: yarn[ours] for ours, key in _YARN.items()}
    own |= _FIXED | {
        "attention.compress_ratios": list(config.compress_ratios),
        "attention.value_length": config.head_dim,
        "swiglu_clamp_exp": [values["swiglu_limit"]] * config.num_hidden_layers,
    }
    return {"general.architecture": ARCHITECTURE} | {f"{ARCHITECTURE}.{k}": own[k] for k in own}


def _typed_values(record: Config | Yarn) -> dict[str, Any]:
    """JSON may write a float as 16, but ds4 and llama.cpp insist on each GGUF key's type."""
    floats = {field.name for field in fields(record) if field.type == "float"}
    return {key: float(value) if key in floats else value for key, value in vars(record).items()}
