"""Properties that hold whatever the weights are."""

import copy
import io
import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from small_model import small_model

import dsv4_mlx
from dsv4_mlx.backend import Backend
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.cache import layer, layout
from dsv4_mlx.runner import runner

LENGTH = 270


@pytest.fixture
def model(golden):
    return dsv4_mlx.load_model(
        golden("flash").folder, dtype=mx.float32, round_trips=False, backend="reference"
    )


@pytest.fixture
def tokens(golden):
    return mx.array(golden("flash").arrays["tokens"][:LENGTH])[None]


def in_chunks(model, tokens, sizes):
    cache, logits, at = model.make_cache(), [], 0
    for size in itertools.cycle(sizes):
        if at >= tokens.shape[1]:
            return mx.concatenate(logits, axis=1), cache
        logits.append(model(tokens[:, at : at + size], cache))
        mx.eval(logits[-1])
        at += size


def worst(got, want):
    got, want = np.array(got), np.array(want)
    return (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()


@pytest.mark.parametrize(
    "sizes", [[1], [3, 1, 124, 2, 5, 130], [127, 1, 1, 128], [LENGTH]], ids=str
)
@pytest.mark.slow("?1?")
def test_chunking_is_invisible(model, tokens, sizes):
    model.layers = model.layers[1:4]
    assert worst(in_chunks(model, tokens, sizes)[0], model(tokens)) < 1e-4


@pytest.mark.slow
def test_chunking_is_invisible_on_the_kernels(model, tokens, kernels):
    want, rows = in_chunks(model, tokens, [LENGTH])
    model.backend = kernels
    got, cache = in_chunks(model, tokens, [3, 1, 124, 2, 40, 1, 86])
    assert worst(got, want) < 1e-4
    for ours, theirs in zip(cache, rows, strict=True):
        for name in ours.layout.buffers:
            count = LENGTH // ours.layout.ratio
            assert worst(ours.arrays[name][:, :count], theirs.arrays[name][:, :count]) < 1e-4


def test_long_calls_are_cut_up_and_buffers_grow(model, tokens, monkeypatch):
    tokens = mx.tile(tokens, (1, 2))
    want = model(tokens)
    monkeypatch.setattr(runner, "CHUNK", 101)
    monkeypatch.setattr(layer, "_SCORES_PER_DISPATCH", 128 * 40)
    monkeypatch.setattr(layer.LayerCache.reserve, "__defaults__", (512,))
    cache = model.make_cache()
    assert worst(model(tokens, cache), want) < 1e-4
    assert cache[2].arrays["rows"].shape[1] == 256


def test_batch_rows_are_independent(model, tokens):
    rows = mx.concatenate([tokens[:, :135], tokens[:, 135:]])
    got, _ = in_chunks(model, rows, [126, 1, 1, 3])
    assert worst(got[1], model(rows[1:])[0]) < 1e-4
    assert worst(got[0], model(rows[:1])[0]) < 1e-4


@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.slow("True")
def test_no_token_changes_an_earlier_logit(golden, tokens, request, on_kernels):
    model = dsv4_mlx.load_model(golden("flash").folder, dtype=mx.float32, backend="reference")
    if on_kernels:
        model.backend = request.getfixturevalue("kernels")
    tokens = tokens[:, :140]
    want = model(tokens)
    for at in (127,) if on_kernels else (3, 101, 127, 128):
        got = model(mx.where(mx.arange(140) == at, (tokens + 1) % 384, tokens))
        assert worst(got[:, :at], want[:, :at]) < 1e-5
        assert worst(got[:, at:], want[:, at:]) > 1e-2


def test_tokens_that_left_every_window_still_count(model, tokens):
    model.layers = model.layers[3:4]
    changed = mx.where(mx.arange(LENGTH) < 100, 7, tokens)
    assert worst(model(changed)[:, -1], model(tokens)[:, -1]) > 1e-4


def test_the_graph_under_the_cache_does_not_grow(model):
    model.layers = model.layers[2:4]
    cache, sizes = model.make_cache(), []
    for _ in generate_step(mx.array([5, 6]), model, max_tokens=300, prompt_cache=cache):
        graph = io.StringIO()
        mx.export_to_dot(graph, [entry.arrays for entry in cache])
        sizes.append(graph.getvalue().count("->"))
    assert max(sizes) <= sizes[0]


def test_a_failed_call_leaves_the_cache_as_it_was(model, tokens):
    class Interrupted(Backend):
        calls = 0

        def run(self, op, *args):
            self.calls += 1
            if self.calls == 25:
                raise KeyboardInterrupt
            return super().run(op, *args)

    cache = model.make_cache()
    model(tokens[:, :50], cache)
    model.backend = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        model(tokens[:, 100:150], cache)
    assert worst(model(tokens[:, 50:60], cache), model(tokens[:, :60])[:, 50:]) < 1e-4


def test_a_copy_of_a_cache_goes_its_own_way(model, tokens):
    cache = model.make_cache()
    model(tokens[:, :50], cache)
    other = copy.deepcopy(cache)
    mx.eval(model(tokens[:, 100:150], cache))
    assert worst(model(tokens[:, 50:60], other), model(tokens[:, :60])[:, 50:]) < 1e-4


def test_a_copy_of_a_model_has_its_own_weights(model, tokens):
    other, want = copy.deepcopy(model), model(tokens[:, :9])
    assert mx.array_equal(other(tokens[:, :9]), want)
    other.norm.weight = 2 * other.norm.weight
    assert worst(other(tokens[:, :9]), 2 * model(tokens[:, :9])) < 1e-5


def test_gradients_reach_the_compressor_through_the_round_trips(golden, tokens):
    model = dsv4_mlx.load_model(golden("flash").folder, dtype=mx.float32)
    model.layers = model.layers[2:3]
    model.train()
    _, gradients = nn.value_and_grad(model, lambda: model(tokens[:, :20]).square().mean())()
    gradients = dict(tree_flatten(gradients))
    for name in ("attn.compressor.wkv.weight", "attn.compressor.ape", "attn.kv_norm.weight"):
        assert 0 < mx.abs(gradients[f"layers.0.{name}"]).max() < mx.inf


def test_flash_rows_take_under_3600_bytes_a_token():
    model = random_model("flash", "release", share_experts=True, dtype=mx.bfloat16, lazy=True)

    def size(tokens):
        cache = model.make_cache()
        for entry in cache:
            entry.reserve(1, tokens)
        return sum(entry.nbytes for entry in cache)

    assert (size(9 * layout.GROWTH) - size(layout.GROWTH)) / (8 * layout.GROWTH) <= 3600
    assert size(1 << 20) < 4e9


@pytest.mark.parametrize("bad", [mx.array([1, 2]), mx.zeros((1, 0), mx.int32), mx.ones((1, 2))])
def test_badly_shaped_tokens_are_refused(model, bad):
    with pytest.raises(dsv4_mlx.Error, match=r"\[batch, tokens\]"):
        model(bad)


def test_a_cache_that_does_not_fit_is_refused(model, golden, tokens):
    with pytest.raises(dsv4_mlx.Error, match="make_cache"):
        model(tokens, dsv4_mlx.load_model(golden("flash").folder).make_cache())
    cache = model.make_cache()
    model(tokens[:, :3], cache)
    with pytest.raises(dsv4_mlx.Error, match="holds 1 sequences"):
        model(mx.ones((2, 1), mx.int32), cache)


def test_a_short_turn_and_a_large_batch_on_the_decode_kernels(kernels):
    model = small_model(num_hidden_layers=1, compress_ratios=[4, 0])
    for shape in [(1, 19), (10, 1)]:
        ids = mx.arange(shape[0] * shape[1]).reshape(shape)
        model.backend = Backend()
        want = model(ids, model.make_cache())
        model.backend = kernels
        assert mx.allclose(model(ids, model.make_cache()), want, atol=1e-4)
