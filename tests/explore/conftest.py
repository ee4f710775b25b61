"""Models of both variants, on the references and on the kernels."""

import mlx.core as mx
import pytest
from small_model import small_model, small_model_41

import dsv4_mlx
from dsv4_mlx.backend import Backend


@pytest.fixture(scope="module", params=["v4", "v41"])
def variant(request):
    """Unrounded, with a hashed layer (V4's first, V4.1's Engram) and a choice of experts."""
    if request.param == "v41":
        return small_model_41(n_routed_experts=4)
    return small_model(n_routed_experts=4, num_hash_layers=1, compress_ratios=[4, 4, 128])


@pytest.fixture(params=["v4-reference", "v41-reference", "v4-kernels", "v41-kernels"])
def anywhere(request, golden):
    """On the kernels these are the shapes that other tests build, so they are compiled once."""
    name, backend = request.param.split("-")
    if name == "v41":
        model = small_model_41()
    elif backend == "reference":
        model = small_model(n_routed_experts=4, num_hash_layers=1, compress_ratios=[4, 4, 128])
    else:
        model = dsv4_mlx.load_model(golden("flash").folder, dtype=mx.float32, round_trips=False)
    model.backend = (
        request.getfixturevalue("prefill_kernels") if backend == "kernels" else Backend()
    )
    return model
