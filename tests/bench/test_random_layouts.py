"""Random models stand in for published checkpoints, so their weights must cost as much."""

from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from dsv4_mlx.bench.random import random_model
from dsv4_mlx.config.presets import FLASH


@pytest.mark.parametrize(("layout", "published"), [("mlx-4bit", 151.48e9), ("mlx-2bit", 96.53e9)])
def test_flash_is_as_large_as_mlx_community_s_pack(layout, published):
    model = random_model("flash", layout, dtype=mx.bfloat16, lazy=True)
    size = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert size == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize("layout", ["mlx-4bit", "mlx-2bit"])
def test_a_quantised_embedding_has_unit_variance_and_the_model_runs(layout):
    config = replace(FLASH, vocab_size=256, hidden_size=256, num_hidden_layers=1, o_lora_rank=64)
    config = replace(config, n_routed_experts=8, moe_intermediate_size=64, q_lora_rank=64)
    config = replace(config, num_attention_heads=8, compress_ratios=(0, 0), num_hash_layers=1)
    model, tokens = random_model(config, layout, backend="reference"), mx.arange(4)[None]
    assert float(model.embed(tokens).std()) == pytest.approx(1, abs=0.3)
    assert mx.isfinite(model(tokens)).all()
