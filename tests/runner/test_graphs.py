"""Compiled decode steps: when they are traced, and that they follow the weights."""

import gc
import weakref

import mlx.core as mx
import pytest
from small_model import References, small_model, some_tokens, worst

from dsv4_mlx.backend import Backend
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.cache import fork, trim
from dsv4_mlx.runner import graphs

PROMPT = mx.array([some_tokens(20)])


@pytest.fixture
def traces(monkeypatch):
    """The shape of each step that the real `mx.compile` traces."""
    shapes, compile = [], mx.compile

    def noting(stage):
        return compile(lambda tokens, *rest: shapes.append(tokens.shape) or stage(tokens, *rest))

    monkeypatch.setattr(graphs.mx, "compile", noting)
    return shapes


@pytest.fixture
def model():
    model = small_model(num_hidden_layers=1, compress_ratios=[4])
    model.backend = References()
    return model


def eager(model, tokens, cache):
    compiling, model.backend = model.backend, Backend()
    try:
        return model(tokens, cache)
    finally:
        model.backend = compiling


def test_a_really_compiled_step_is_right_and_is_traced_again_only_when_a_buffer_grows(
    model, traces
):
    want, got = filled_cache(model, 4090), filled_cache(model, 4090)
    counts = []
    for token in range(10):
        tokens = mx.array([[token]])
        assert worst(model(tokens, got), eager(model, tokens, want)) < 1e-4
        counts.append(len(traces))
    # With and without a group that completes.
    assert counts == [2] * 6 + [4] * 4


def test_graphs_survive_any_prefill(model, traces):
    ours, other = model.make_cache(), model.make_cache()
    model(PROMPT, ours)
    model(PROMPT[:, :1], ours)
    before = len(traces)
    for cache in (other, ours, model.make_cache()):
        model(PROMPT, cache)
        model.catch_up(cache)
        model(PROMPT[:, :1], cache)
        model(PROMPT[:, :1], ours)
    assert len(traces) == before > 0


def test_a_first_prompt_of_sixteen_tokens_is_not_traced(model, traces):
    mx.eval(model(PROMPT[:, :16]), model(PROMPT[:, :16], model.make_cache()))
    assert not traces


def test_verifying_fifteen_drafts_is_one_compiled_step(model, traces):
    want, got = filled_cache(model, 100), filled_cache(model, 100)
    assert worst(model(PROMPT[:, :16], got), eager(model, PROMPT[:, :16], want)) < 1e-4
    assert set(traces) == {(1, 16)}
    assert trim(got, 15) == trim(want, 15) == 15
    assert worst(eager(model, PROMPT[:, :1], got), eager(model, PROMPT[:, :1], want)) < 1e-4


@pytest.mark.parametrize("count", [1, 16])
def test_under_the_caller_s_own_transformation_no_step_is_compiled(model, traces, count):
    cache, tokens = filled_cache(model, 100), PROMPT[:, :count]
    (got,), _ = mx.jvp(lambda x: x + model(tokens, fork(cache)), [mx.zeros(())], [mx.ones(())])
    assert not traces and worst(got, eager(model, tokens, cache)) < 1e-4


def test_a_batch_of_mlx_lm_s_default_size_is_compiled(model, traces):
    model(mx.ones((32, 1), mx.int32), model.make_cache())
    assert set(traces) == {(32, 1)}


@pytest.mark.parametrize("change", ["assign", "multiply", "overwrite", "copy"])
def test_a_changed_weight_reaches_the_next_step(model, change):
    norm, cache = model.layers[0].attn_norm, model.make_cache()
    mx.eval(model(PROMPT, cache), model(PROMPT[:, :1], cache))
    if change == "assign":
        norm.weight = -norm.weight
    elif change == "multiply":
        norm.weight *= -1
    elif change == "overwrite":
        norm.weight[:] = 0.5
    else:
        norm.weight[:] = model.norm.weight
    cache = model.make_cache()
    model(PROMPT, cache)
    want = model(mx.concatenate([PROMPT, PROMPT[:, :1]], axis=1), model.make_cache())[:, -1:]
    assert worst(model(PROMPT[:, :1], cache), want) < 1e-4


def test_graphs_do_not_keep_a_deleted_model_alive():
    model = small_model(num_hidden_layers=1, compress_ratios=[0])
    model.backend = References()
    model(PROMPT[:, :1], model.make_cache())
    weight = weakref.ref(model.head.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
