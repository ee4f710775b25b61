"""What a checkpoint is and what it needs, from its headers alone."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from ..config.presets import variant_of
from ..models import Model
from . import memory
from .checkpoint import FORMAT_KEY, Checkpoint
from .matching import Entry
from .names import VISION


def summarise(
    checkpoint: Checkpoint, model: Model, entries: list[Entry], context: int
) -> dict[str, Any]:
    """`model` and `entries` are a `build.skeleton`."""
    config = checkpoint.config
    types: dict[str, Counter[str]] = {}
    for entry in entries:
        name = entry.outline().format.label
        types.setdefault(_part(entry), Counter())[name] += memory.entry_bytes(entry)
    weights = sum(part.total() for part in types.values())
    fixed, cache = memory.cache_bytes(model, 0), memory.cache_bytes(model, context)
    per_token = sum(model.layout(layer).bytes_per_token for layer in model.layers)
    room = memory.capacity()
    spare = room.nbytes - weights - fixed
    longest = min(config.max_position_embeddings, spare / per_token if per_token else math.inf)
    # Every drafter that the catalogue names is a DSpark.
    dspark = checkpoint.folder.drafter or any(path.startswith("mtp.") for path in checkpoint.groups)
    return {
        "model": str(checkpoint),
        "variant": variant_of(config),
        "layout": _layout(checkpoint),
        "parameters": sum(math.prod(e.slot.shape) for e in entries if e.slot.key != "tid2eid"),
        "drafter": "MTP" if model.mtp else "DSpark" if dspark else None,
        "experts": config.n_routed_experts,
        "experts_per_token": config.num_experts_per_tok,
        "window": config.sliding_window,
        "index_topk": config.index_topk,
        "layers": [
            {
                "ratio": plan.ratio,
                "compresses": plan.compresses,
                "indexed": plan.indexed,
                "router": "hash" if plan.hashed else "score",
                "engram": plan.engram,
            }
            for plan in config.plans
        ],
        "types": {part: dict(sizes.most_common()) for part, sizes in types.items()},
        "file_bytes": sum(tensor.nbytes for tensor in checkpoint.tensors),
        "weight_bytes": weights,
        "weight_bytes_per_token": sum(map(bytes_per_token, entries)),
        "engram_bytes": sum(tensor.nbytes for table in checkpoint.tables for tensor in table),
        "context": context,
        "cache_bytes": cache,
        "cache_bytes_per_token": per_token,
        "total_bytes": weights + cache,
        "available_bytes": int(room.nbytes),
        "available_is": room.what,
        "fits": weights + cache <= room.nbytes,
        "longest_context": int(longest) if spare > 0 else 0,
    }


def bytes_per_token(entry: Entry) -> int:
    """How much of a parameter a decode step reads."""
    slot = entry.slot
    if slot.path.startswith(("mtp.", *VISION)):
        return 0
    nbytes = memory.entry_bytes(entry)
    if slot.routed:
        return nbytes // slot.shape[0] * entry.config.num_experts_per_tok
    return nbytes // slot.shape[0] if slot.path == "embed" or slot.key == "tid2eid" else nbytes


def _layout(checkpoint: Checkpoint) -> str:
    if checkpoint.gguf is not None:
        return "GGUF"
    if FORMAT_KEY in checkpoint.metadata:
        return "MLX, from dsv4 convert"
    names = [tensor.name for tensor in checkpoint.tensors]
    if any(name.endswith(".scales") for name in names):
        return "MLX"
    return "transformers" if any(".self_attn." in name for name in names) else "DeepSeek release"


def _part(entry: Entry) -> str:
    slot = entry.slot
    if slot.path.startswith("mtp."):
        return "drafter"
    if slot.path.startswith(VISION):
        return "vision"
    if ".engram." in slot.path:
        return "Engram projections"
    if slot.kind is None:
        return "routers, norms, mixes"
    if ".ffn." in slot.path:
        return "routed experts" if slot.routed else "shared experts"
    return "attention" if ".attn." in slot.path else "embedding and head"
