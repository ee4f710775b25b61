import json
from dataclasses import replace

import pytest
from checkpoints.tiny import CONFIG

from dsv4_mlx import Error
from dsv4_mlx.checkpoint.checkpoint import config_from
from dsv4_mlx.config import Rope, Yarn
from dsv4_mlx.config.presets import FLASH, PRO, variant_of
from dsv4_mlx.models.registry import read_config


def published(shared_dir, name):
    return json.loads((shared_dir / "formats" / "configs" / name / "config.json").read_text())


def test_plans_follow_the_ratios():
    plain, indexed, dense = read_config(CONFIG).plans
    assert (plain.ratio, plain.hashed, plain.rope) == (0, True, Rope(10000.0))
    assert (indexed.indexed, indexed.hashed) == (True, False)
    assert (dense.ratio, dense.indexed, dense.rope) == (128, False, Rope(160000.0, Yarn(16, 65536)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "deepseek_v3"),
        ("scoring_func", "sigmoid"),
        ("hidden_size", None),
        ("hidden_size", "128"),
        ("hidden_size", 128.0),
        ("hidden_size", True),
        ("hidden_size", -1),
        ("hidden_size", 1 << 40),
        ("num_attention_heads", 1 << 30),
        ("hc_mult", 100_000),
        ("o_groups", 0),
        ("o_groups", 3),
        ("head_dim", 96),
        ("index_head_dim", 96),
        ("num_experts_per_tok", 5),
        ("rms_norm_eps", float("nan")),
        ("compress_ratios", 4),
        ("compress_ratios", [0, 4]),
        ("compress_ratios", [0, 8, 128]),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("rope_scaling", {"type": "yarn"}),
        ("layer_types", ["full_attention"]),
        ("mlp_layer_types", ["moe", "hash_moe", "moe"]),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    with pytest.raises(Error, match=key):
        read_config(CONFIG | {key: value})


def test_a_config_that_transformers_saved_means_the_same():
    from transformers import DeepseekV4Config

    saved = json.loads(DeepseekV4Config.from_dict(json.loads(json.dumps(CONFIG))).to_json_string())
    assert not {"compress_ratios", "num_hash_layers", "rope_scaling"} & set(saved)
    assert read_config(saved) == replace(read_config(CONFIG), compress_ratios=(0, 4, 128))


@pytest.mark.parametrize(
    ("name", "preset"), [("v4-flash", FLASH), ("v4-pro", PRO), ("mlx-community-4bit", FLASH)]
)
def test_the_presets_are_the_published_configs(shared_dir, name, preset):
    assert read_config(published(shared_dir, name)) == preset


def test_nvidia_s_config_is_flash_s(shared_dir):
    assert config_from(published(shared_dir, "v4-flash-nvidia-nvfp4"), "config.json") == FLASH


def test_another_published_config_is_refused_by_name(shared_dir):
    with pytest.raises(Error, match="deepseek_ref"):
        config_from(published(shared_dir, "v4-flash-sgl-fp8"), "config.json")


def test_variants_are_named_by_their_trunk():
    assert variant_of(PRO) == "DeepSeek V4 Pro"
    assert variant_of(replace(FLASH, n_routed_experts=160)).endswith("Flash, 160 of 256 experts")
    assert "custom" in variant_of(read_config(CONFIG))
