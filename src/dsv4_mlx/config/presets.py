"""The configs of DeepSeek's released models."""

from __future__ import annotations

from dataclasses import replace

from .v4 import Config, Yarn
from .v41 import Config41, EngramConfig, VisionConfig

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
V41 = Config41(
    vocab_size=129280,
    hidden_size=5120,
    num_hidden_layers=40,
    compress_ratios=(0, 0, *[2] * 18, *[1] * 20, 0, 0, 0),
    num_attention_heads=64,
    head_dim=512,
    q_lora_rank=1280,
    o_groups=8,
    o_lora_rank=1024,
    index_n_heads=32,
    index_head_dim=128,
    index_topk=512,
    n_routed_experts=384,
    num_experts_per_tok=6,
    moe_intermediate_size=2304,
    rope_scaling=FLASH.rope_scaling,
    kv_source_layer_ids=(2, 8, 14, 20),
    index_source_layer_ids=(2, 8, 14, 20, 24, 28, 32, 36),
    candidate_source_layer_id=20,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    image_token_id=129264,
    dspark_block_size=5,
    dspark_noise_token_id=128799,
    dspark_target_layer_ids=(37, 38, 39),
    dspark_markov_rank=256,
    dspark_n_routed_experts=128,
    dspark_num_experts_per_tok=3,
    engram=EngramConfig(
        layer_ids=(1, 14),
        num_embeddings=(384006168, 384016682),
        max_ngram_size=4,
        vocab_size=16000000,
        n_heads=8,
        head_dim=256,
        compressed_vocab_size=99092,
    ),
    vision=VisionConfig(
        num_hidden_layers=32, hidden_size=1024, num_attention_heads=16, intermediate_size=2816
    ),
)
PRESETS = {"flash": FLASH, "pro": PRO, "v41": V41}

_NAMES = {"flash": "V4 Flash", "pro": "V4 Pro", "v41": "V4.1 Flash"}
_TRUNK = ("hidden_size", "num_attention_heads", "moe_intermediate_size", "vocab_size", "plans")


def variant_of(config: Config) -> str:
    """The released model whose trunk this is, whatever its drafter and however it was pruned."""
    for name, preset in PRESETS.items():
        if all(getattr(config, key) == getattr(preset, key) for key in _TRUNK):
            kept, experts = config.n_routed_experts, preset.n_routed_experts
            pruned = f", {kept} of {experts} experts" if kept != experts else ""
            return f"DeepSeek {_NAMES[name]}{pruned}"
    return f"DeepSeek {'V4.1' if isinstance(config, Config41) else 'V4'} architecture, custom size"
