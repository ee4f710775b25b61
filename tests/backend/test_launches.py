"""Decode is bound by launches, so all that a step of Flash launches is counted."""

import functools

import mlx.core as mx
import pytest
from launch_count import as_on_a_gpu, mlx_launches
from mlx.utils import tree_map

from dsv4_mlx import edit
from dsv4_mlx.backend import tuning
from dsv4_mlx.bench.launch_log import LaunchLog, stand_in
from dsv4_mlx.bench.random import LAYOUTS, random_model


@pytest.fixture(autouse=True)
def _gpu_graphs(monkeypatch):
    as_on_a_gpu(monkeypatch)


@functools.cache
def flash(layout):
    model = random_model("flash", layout, share_experts=True, dtype=mx.bfloat16, lazy=True)
    model.update(tree_map(lambda x: stand_in(x.shape, x.dtype), model.parameters()))
    return model


def decode_step(layout, table, context):
    """How many of our kernels it launches, and MLX's launches by primitive."""
    backend = LaunchLog("metal", table)
    theirs = mlx_launches(backend.read(flash(layout), 1, 1, context))
    return len(backend.launches), theirs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_launches_of_a_step_that_completes_no_group(layout):
    ours, theirs = decode_step(layout, tuning.METAL, 32769)
    print(f"{layout}: {ours} kernels of ours and {theirs.total()} launches of MLX's")
    assert ours + theirs.total() <= 665, (ours, theirs)


@pytest.mark.parametrize(("context", "compressors"), [(32771, 2 * 21), (32895, 2 * 21 + 20)])
def test_completing_a_group_adds_a_kernel_and_a_scatter_for_each_compressor(context, compressors):
    """Every 4th step completes a group in 21 layers, and every 128th in 20 more."""
    ours, theirs = decode_step("q2", tuning.METAL, context)
    print(f"At {context}: {ours} kernels of ours and {theirs.total()} launches of MLX's")
    assert ours - decode_step("q2", tuning.METAL, 32769)[0] == theirs["Scatter"] == compressors


@pytest.mark.parametrize("layout", ["q2", "release"])
def test_with_every_fusion_a_token_takes_at_most_450_kernels_on_average(layout):
    (ours, theirs), (closing, _) = (decode_step(layout, tuning.CUDA, n) for n in (32769, 32771))
    assert (3 * ours + closing) / 4 <= 450
    assert theirs.total() <= 32


@pytest.mark.parametrize(
    ("table", "context", "most"),
    [("metal", 32769, 625), ("metal", 131073, 646), ("cuda", 32769, 431), ("cuda", 131073, 452)],
)
def test_our_own_launches_of_a_decode_step(table, most, context):
    ours, theirs = decode_step("q2", tuning.TABLES[table], context)
    assert ours <= most
    assert not {"Matmul", "Scatter", "GatherMM"} & set(theirs)


def test_only_an_edited_layer_launches_more_and_only_inside_the_block():
    ours, theirs = decode_step("q2", tuning.METAL, 32769)
    with edit(flash("q2"), {"layers.9.streams": lambda value, _: -value}):
        edited = decode_step("q2", tuning.METAL, 32769)
    # One more Hyper-Connection writes the streams. MLX negates them and resets the pending mix.
    assert edited[0] == ours + 2
    assert edited[1] - theirs == {"Negative": 1, "Arange": 2, "Equal": 1, "AsType": 2}
    assert decode_step("q2", tuning.METAL, 32769) == (ours, theirs)


def test_the_count_sees_hidden_copies_and_passes_over_views():
    x = stand_in((4, 6), mx.float32)
    assert mlx_launches(x[1:].reshape(2, 9)[None].T) == {}
    assert mlx_launches(x[:, 1:].reshape(2, 10)) == {"Reshape": 1}
    assert mlx_launches(mx.concatenate([x, -x])) == {"Negative": 1, "Concatenate": 2}
    assert mlx_launches(mx.depends(stand_in((3,), mx.int32), [x, x.T])) == {"copy": 1}
