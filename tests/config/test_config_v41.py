import json
from pathlib import Path

import pytest

from dsv4_mlx import Error
from dsv4_mlx.config.presets import V41, variant_of
from dsv4_mlx.models.registry import read_config

CONFIG = json.loads((Path(__file__).parents[1] / "goldens/v41/v41-text/config.json").read_text())


def changed(key, value):
    section, _, key = key.rpartition(".")
    section = section or "text_config"
    return CONFIG | {section: CONFIG[section] | {key: value}}


def test_the_preset_is_the_published_config(shared_dir):
    values = json.loads((shared_dir / "formats/configs/v41-flash/config.json").read_text())
    assert read_config(values) == V41
    assert variant_of(V41) == "DeepSeek V4.1 Flash"


def test_plans_say_where_rows_and_picks_come_from():
    config = read_config(CONFIG)
    plans = [config.plan(n) for n in range(11)]
    flags = ("compresses", "indexed", "shortlists", "decoder", "hashed")
    layers = [[n for n, plan in enumerate(plans) if getattr(plan, flag)] for flag in flags]
    assert layers == [[1, 3, 4], [1, 3, 4, 6], [4], [4, 5, 6, 7], []]
    assert [plan.rope.yarn is not None for plan in plans] == [p.ratio > 0 for p in plans]
    assert variant_of(config) == "DeepSeek V4.1 architecture, custom size"


def test_engram_the_shortlist_and_vision_are_optional():
    text = CONFIG["text_config"] | {"engram_layer_ids": [], "candidate_source_layer_id": -1}
    config = read_config({"model_type": "deepseek_v41", "text_config": text})
    assert (config.engram, config.vision) == (None, None)
    assert not any(plan.shortlists for plan in config.plans)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("scoring_func", "sigmoid"),
        ("compress_ratios", [0, 4, 4, 4, 1, 1, 1, 1]),
        ("compress_ratios", [0, 2, 2, 2, 1, 1, 1, 1, 1]),
        ("kv_source_layer_ids", None),
        ("kv_source_layer_ids", 4),
        ("kv_source_layer_ids", [3, 4]),
        ("kv_source_layer_ids", [1, 3]),
        ("kv_source_layer_ids", [0, 1, 4]),
        ("kv_source_layer_ids", [1, 4, 3]),
        ("kv_source_layer_ids", [1, 4, "5"]),
        ("index_source_layer_ids", [1, 4, 6]),
        ("index_source_layer_ids", [1, 3, 4, 8]),
        ("candidate_source_layer_id", 6),
        ("candidate_topk_blocks", 0),
        ("image_token_id", 384),
        ("num_hash_layers", 1),
        ("dspark_target_layer_ids", [5, 9]),
        ("engram_layer_ids", [1, 8]),
        ("engram_num_embeddings", [1362]),
        ("engram_head_dim", 48),
        ("engram_n_heads", None),
        ("engram_vocab_size", 0),
        ("engram_pad_token_id", 384),
        ("vision_config.hidden_size", 100),
        ("vision_config.patch_size", "14"),
        ("vision_config.intermediate_size", None),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    with pytest.raises(Error, match=key):
        read_config(changed(key, value))
