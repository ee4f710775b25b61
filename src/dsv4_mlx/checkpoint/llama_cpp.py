"""What llama.cpp's V4.1 GGUFs, such as unsloth's, have that its V4 files do not.

They name the same architecture as ds4's, but hold no config.json. All their Engram tables are one
tensor, which llama.cpp calls a per-layer embedding (PLE).
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from ..config.v41 import Config41, EngramConfig
from .folder import damaged
from .tensors import Tensor

TABLES = "per_layer_token_embd.weight"

# config.json's key -> the GGUF key, without its `deepseek41.` prefix.
_SOURCES = {
    "kv_source_layer_ids": "attention.kv_source_layers",
    "index_source_layer_ids": "attention.indexer.source_layers",
}
_CANDIDATES = {
    "candidate_source_layer_id": "attention.indexer.candidate_source_layer",
    "candidate_topk_blocks": "attention.indexer.candidate_top_k_blocks",
    "candidate_block_size": "attention.indexer.candidate_block_size",
}
_ENGRAM = {
    "engram_layer_ids": "ple.layers",
    "engram_max_ngram_size": "ple.ngram_size",
    "engram_n_heads": "ple.heads_per_ngram",
    "engram_head_dim": "embedding_length_per_layer_input",
    "engram_pad_token_id": "engram.pad_token_id",
}
_LISTS = ("ple.layers", "ple.head_vocab_sizes", "ple.head_offsets", "engram.token_map")


def required_keys(tensors: list[Tensor]) -> list[str]:
    has_engram = any("engram" in tensor.name or tensor.name == TABLES for tensor in tensors)
    return [*_SOURCES.values(), *dict.fromkeys([*_ENGRAM.values(), *_LISTS] * has_engram)]


def config_values(own: Mapping[str, Any], label: str) -> dict[str, Any]:
    """V4.1's own keys of config.json. `own` is the metadata, without the architecture's prefix."""
    keys = _SOURCES | _CANDIDATES | _ENGRAM
    values = {ours: own[theirs] for ours, theirs in keys.items() if theirs in own}
    values["model_type"] = Config41.model_type
    if "ple.layers" not in own:
        return values
    layers, sizes, offsets, classes = (_numbers(own, key, label) for key in _LISTS)
    heads, spare = divmod(len(sizes), len(layers))
    if spare or offsets != list(accumulate(sizes[:-1], initial=0)):
        raise damaged(label, "its ple.head_offsets do not follow from its ple.head_vocab_sizes")
    return values | {
        "engram_num_embeddings": [sum(sizes[n : n + heads]) for n in range(0, len(sizes), heads)],
        # The heads' sizes are the primes from this number on, so the first will do.
        "engram_vocab_size": sizes[0],
        "engram_compressed_vocab_size": max(classes) + 1,
    }


def _numbers(own: Mapping[str, Any], key: str, label: str) -> list[int]:
    found = own.get(key)
    if not (isinstance(found, list) and found and all(type(n) is int for n in found)):
        raise damaged(label, f"its {key} is {found!r:.40}, not a list of whole numbers")
    return found


def with_tables(tensors: list[Tensor], engram: EngramConfig, label: str) -> list[Tensor]:
    """`tensors`, with each layer's rows of the one table as a tensor under ds4's name."""
    whole = next((tensor for tensor in tensors if tensor.name == TABLES), None)
    if whole is None:
        return tensors
    if len(whole.shape) != 2 or whole.shape[0] < sum(engram.num_embeddings):
        reason = f"{TABLES} has shape {list(whole.shape)}, with too few rows for its Engram heads"
        raise damaged(label, reason)
    width, starts = whole.nbytes // whole.shape[0], accumulate(engram.num_embeddings, initial=0)
    return [tensor for tensor in tensors if tensor is not whole] + [
        whole._replace(
            name=f"blk.{layer}.engram_embd.weight",
            shape=(rows, whole.shape[1]),
            nbytes=rows * width,
            offset=whole.offset + start * width,
        )
        for layer, rows, start in zip(engram.layer_ids, engram.num_embeddings, starts, strict=False)
    ]
