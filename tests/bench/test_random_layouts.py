"""Random models stand in for published checkpoints, so their weights must cost as much."""

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

from dsv4_mlx.bench.random import random_model


@pytest.mark.parametrize(("layout", "published"), [("mlx-4bit", 151.48e9), ("mlx-2bit", 96.53e9)])
def test_flash_is_as_large_as_mlx_community_s_pack(layout, published):
    model = random_model("flash", layout, dtype=mx.bfloat16, lazy=True)
    size = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert size == pytest.approx(published, rel=1e-3)
