"""Choosing a backend, and falling back from a kernel that fails its check."""

import warnings
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import dsv4_mlx
from dsv4_mlx.backend import Backend, Target, open_backend, sources, tuning
from dsv4_mlx.errors import FallbackWarning

TOKENS = mx.arange(40)[None]


@pytest.fixture
def model(golden):
    model = dsv4_mlx.load_model(
        golden("flash").folder, dtype=mx.float32, round_trips=False, backend="reference"
    )
    model.layers = model.layers[2:4]
    return model


@pytest.fixture
def fresh_target(target):
    return replace(target, verdicts={}, _built={})


@pytest.fixture(
    params=[
        ("1.0f / totals[h]", "1.1f / totals[h]", "disagrees with its reference"),
        ("1.0f / totals[h]", "1.0f / no_such_name", "failed to build"),
    ],
    ids=["wrong", "uncompilable"],
)
def broken_attention(request, monkeypatch):
    old, new, message = request.param
    real = sources.kernel
    assert old in real("attend")[1]
    monkeypatch.setattr(sources, "kernel", lambda n: (real(n)[0], real(n)[1].replace(old, new)))
    return message


def test_auto_falls_back_for_that_op_alone_with_one_warning(model, fresh_target, broken_attention):
    want = model(TOKENS)
    model.backend = Backend(fresh_target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = [model(TOKENS), model(TOKENS)]
    (warning,) = caught
    assert warning.category is FallbackWarning
    assert broken_attention in str(warning.message)
    assert {type(op).__name__ for op in model.backend.fallbacks} == {"Attend"}
    assert all(np.allclose(logits, want, atol=1e-3) for logits in got)


def test_a_named_backend_raises(model, fresh_target, broken_attention):
    model.backend = Backend(fresh_target, strict=True)
    with pytest.raises(dsv4_mlx.Error, match=broken_attention):
        model(TOKENS)


def test_a_backend_that_is_not_here_is_refused():
    absent = "cuda" if mx.metal.is_available() else "metal"
    with pytest.raises(dsv4_mlx.Error, match=f"needs a {absent} GPU"):
        open_backend(absent)
    with pytest.raises(dsv4_mlx.Error, match="Choose one of"):
        open_backend("opencl")


def as_on_cuda(target):
    """It takes the paths that only CUDA takes."""
    return replace(target, tuning=tuning.CUDA, lazy=False)


def test_matrices_too_narrow_for_a_kernel_run_on_a_named_backend(golden, target):
    model = dsv4_mlx.load_model(golden("v41-text").folder, dtype=mx.float32, round_trips=False)
    model.backend = Backend()
    want, cache = model(TOKENS[:, :24]), model.make_cache()
    model.backend = Backend(as_on_cuda(target), strict=True)
    got = [model(TOKENS[:, :23], cache), model(TOKENS[:, 23:24], cache)]
    assert np.allclose(mx.concatenate(got, axis=1), want, atol=1e-3)


def test_kernels_that_differ_only_in_an_argument_s_type_have_their_own_names(tmp_path, monkeypatch):
    """MLX's CUDA backend would otherwise run the first on the second's arguments."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = []
    target = Target("cuda", tuning.CUDA, builder=lambda name, **_: names.append(name) or dict)
    for dtype in (mx.float32, mx.bfloat16):
        outputs = {"out": ((8,), dtype)}
        target.launch("route", {"x": mx.zeros(8)}, outputs, groups=(1, 1, 1), simds=1, template={})
    assert len(set(names)) == 2
