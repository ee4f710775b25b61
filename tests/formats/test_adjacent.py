"""A matrix whose planes share a buffer is one argument of a launch, until it is edited."""

import gc

import mlx.core as mx
import pytest
from op_cases import A2, BF16, F32, FP8, Q8

from dsv4_mlx.backend.tuning import METAL
from dsv4_mlx.bench.launch_log import LaunchLog
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.formats.adjacent import are_adjacent, can_be_adjacent, make_adjacent
from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.formats.matrix import Matrix, Nvfp4, random_matrix
from dsv4_mlx.ops import linear
from dsv4_mlx.ops.products import exact_product


@pytest.mark.parametrize("format", [A2, FP8, Q8, Nvfp4(scaled=True)], ids=lambda f: f.label)
def test_the_planes_keep_their_values_and_take_no_more_memory(format):
    apart = random_matrix(format, Draw(), 2, 2048, 384)
    mx.eval(apart.planes)
    mx.synchronize()
    mx.clear_cache()
    before, matrix = mx.get_active_memory(), make_adjacent(apart)
    mx.eval(matrix.planes)
    mx.synchronize()
    assert mx.get_active_memory() - before < 1.2 * sum(plane.nbytes for plane in apart.planes)
    assert can_be_adjacent(apart) and are_adjacent([matrix]) and not are_adjacent([matrix, apart])
    assert all(map(mx.array_equal, matrix.planes, apart.planes))
    del matrix
    gc.collect()
    assert mx.get_active_memory() <= before


def test_planes_that_would_lose_their_alignment_stay_apart():
    assert not can_be_adjacent(random_matrix(A2, Draw(), 5, 128))
    assert not can_be_adjacent(random_matrix(A2, Draw(), 16, 64))


@pytest.mark.parametrize("change", ["none", "assign", "multiply", "one value", "copy"])
def test_an_edited_plane_reaches_the_kernel(change, kernels):
    matrix, x = make_adjacent(random_matrix(A2, Draw(), 16, 128)), Draw(1).normal(1, 128)
    mx.eval(matrix.planes)
    codes, scales, biases = matrix.planes
    if change == "assign":
        scales = 2 * scales
    elif change == "multiply":
        scales *= 2
    elif change == "one value":
        codes[3, 0] = 0
    elif change == "copy":
        biases[:] = scales
    matrix = Matrix(A2, (codes, scales, biases))
    assert are_adjacent([matrix]) == (change == "none")
    (got,) = linear.project(kernels, x, [matrix], [F32])
    assert mx.allclose(got, exact_product(x, matrix), atol=1e-5)


def test_an_affine_model_binds_only_its_routed_experts_apart():
    def arguments(layout):
        model = random_model("flash", layout, share_experts=True, dtype=BF16, lazy=True)
        model.layers, backend = model.layers[3:5], LaunchLog("metal", METAL)
        backend.read(model, 1, 1, 4097)
        return sum(len(kernel.inputs) for _, kernel in backend.launches)

    # Scales and biases for three stacks in two layers and for the head, less two codebooks.
    assert arguments("mlx-2bit") - arguments("q2") == 2 * (3 * 2 + 1) - 2
