"""Decode is bound by launches, so all that a step of Flash launches is counted."""

import functools

import mlx.core as mx
import pytest
from launch_count import mlx_launches
from mlx.utils import tree_map

from dsv4_mlx.backend import tuning
from dsv4_mlx.bench.dry_run import DryRun, stand_in
from dsv4_mlx.bench.random import LAYOUTS, random_model


@functools.cache
def flash(layout):
    model = random_model("flash", layout, share_experts=True, dtype=mx.bfloat16, lazy=True)
    model.update(tree_map(lambda x: stand_in(x.shape, x.dtype), model.parameters()))
    return model


def decode_step(layout, table, context):
    """How many of our kernels it launches, and MLX's launches by primitive."""
    backend = DryRun("metal", table)
    theirs = mlx_launches(backend.read(flash(layout), 1, 1, context))
    return len(backend.launches), theirs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_launches_of_a_decode_step_on_metal(layout):
    ours, theirs = decode_step(layout, tuning.METAL, 32769)
    for name, context in [("no group", 32769), ("groups of 4", 32771), ("all groups", 32767)]:
        own, others = decode_step(layout, tuning.METAL, context)
        print(f"{layout}, completing {name}: {own} kernels and {others.total()} MLX launches", others)
    assert ours + theirs.total() <= 760, (ours, theirs)


@pytest.mark.parametrize(("table", "most"), [("metal", 732), ("cuda", 645)])
@pytest.mark.parametrize("context", [32769, 131073])
def test_our_own_launches_of_a_decode_step(table, most, context):
    ours, theirs = decode_step("q2", tuning.TABLES[table], context)
    assert ours <= most
    assert not {"Matmul", "Scatter", "GatherMM"} & set(theirs)


def test_the_count_sees_hidden_copies_and_passes_over_views():
    x = stand_in((4, 6), mx.float32)
    assert mlx_launches(x[1:].reshape(2, 9)[None].T) == {}
    assert mlx_launches(x[:, 1:].reshape(2, 10)) == {"Reshape": 1}
    assert mlx_launches(mx.concatenate([x, -x])) == {"Negative": 1, "Concatenate": 2}
    assert mlx_launches(mx.depends(stand_in((3,), mx.int32), [x, x.T])) == {"copy": 1}
