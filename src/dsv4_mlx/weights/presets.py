"""The configs of DeepSeek's released models."""

from __future__ import annotations

from dataclasses import replace

from ..config import Config, Yarn

FLASH = Config(
    vocab_size=129280,
    hidden_size=4096,
    num_hidden_layers=43,
    compress_ratios=(0, 0, *(4, 128) * 20, 4, 0),
    num_attention_heads=64,
    head_dim=512,
    q_lora_rank=1024,
    o_groups=8,
    o_lora_rank=1024,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    n_routed_experts=256,
    num_experts_per_tok=6,
    moe_intermediate_size=2048,
    num_hash_layers=3,
    rope_scaling=Yarn(factor=16, original_max_position_embeddings=65536),
)
PRO = replace(
    FLASH,
    hidden_size=7168,
    num_hidden_layers=61,
    compress_ratios=(128, 128, *(4, 128) * 29, 4, 0),
    num_attention_heads=128,
    q_lora_rank=1536,
    o_groups=16,
    index_topk=1024,
    n_routed_experts=384,
    moe_intermediate_size=3072,
    routed_scaling_factor=2.5,
)
PRESETS = {"flash": FLASH, "pro": PRO}

_TRUNK = ("hidden_size", "num_attention_heads", "moe_intermediate_size", "vocab_size", "plans")


def variant_of(config: Config) -> str:
    """The released model whose trunk this is, whatever its drafter and however it was pruned."""
    for name, preset in PRESETS.items():
        if all(getattr(config, key) == getattr(preset, key) for key in _TRUNK):
            kept, experts = config.n_routed_experts, preset.n_routed_experts
            pruned = f", {kept} of {experts} experts" if kept != experts else ""
            return f"DeepSeek V4 {name.title()}{pruned}"
    return "DeepSeek V4 architecture, custom size"
