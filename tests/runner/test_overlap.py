"""Passes that start on the GPU before the host has built all their layers."""

import io
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from small_model import References, small_model, small_model_41, some_tokens, worst

from dsv4_mlx import cache as caches
from dsv4_mlx.backend import Backend, targets
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.cache.layout import GROWTH
from dsv4_mlx.hooks import Hook, Hooks
from dsv4_mlx.runner import graphs, runner

TOKENS = mx.array([some_tokens(140)])


@pytest.fixture(params=[small_model, small_model_41])
def model(request, monkeypatch):
    monkeypatch.setattr(runner, "THROTTLED_FROM", 20)
    monkeypatch.setattr(graphs, "_STAGES", range(9))
    if targets.available() is None:
        # The CPU would spend a minute building fused kernels.
        monkeypatch.setattr(graphs.mx, "compile", lambda stage: stage)
    return request.param()


def pending(*arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return graph.getvalue().count("->")


def addresses(cache):
    buffers = [entry.arrays[name] for entry in cache for name in entry.layout.buffers]
    return [np.array(buffer, copy=False).ctypes.data for buffer in buffers]


def test_a_long_pass_computes_its_cache_but_not_its_logits(model):
    model.early_exit, cache = "off", model.make_cache()
    logits = model(TOKENS, cache)
    assert not pending([entry.arrays for entry in cache[:-1]])
    assert pending(logits)
    assert worst(logits, model(TOKENS)) < 1e-4


def test_steps_in_stages_give_the_whole_pass(model):
    read = partial(model.read, hidden_layers=(0, 2))
    (logits, features), cache, at = read(TOKENS), model.make_cache(), 110
    model(TOKENS[:, :at], cache)
    model.backend = References()
    for count, back in [(1, 0), (2, 1), (6, 0), (1, 0), (6, 3), (6, 0), (2, 0), (5, 0)]:
        got = read(TOKENS[:, at : at + count], cache)
        assert worst(got[0], logits[:, at : at + count]) < 1e-4
        assert worst(got[1], features[:, at : at + count]) < 1e-4
        at += count - caches.trim(cache, back)


@pytest.mark.parametrize("count", [4, 130])
def test_rows_are_appended_in_place(model, count):
    model.early_exit, cache = "off", filled_cache(model, 126)
    before, model.backend = addresses(cache), References()
    mx.eval(model(TOKENS[:, :count], cache))
    assert addresses(cache) == before


@pytest.mark.parametrize("count", [6, 130])
@pytest.mark.parametrize("start", [126, GROWTH - 2])
def test_a_pass_that_fails_late_leaves_the_cache_as_it_was(model, start, count):
    class Interrupt(Hook):
        salt = "interrupt"

        def wants(self, layer, kind):
            if layer == 2:
                raise KeyboardInterrupt

    cache = filled_cache(model, start)
    want = model(TOKENS[:, -9:], filled_cache(model, start))
    model.backend, model.hooks = References(), Hooks((Interrupt(),))
    with pytest.raises(KeyboardInterrupt):
        model(TOKENS[:, :count], cache)
    model.hooks = Hooks()
    got = [model(TOKENS[:, at : at + 1], cache) for at in range(131, 140)]
    assert worst(mx.concatenate(got, axis=1), want) < 1e-4


def test_a_long_pass_can_be_differentiated(monkeypatch):
    model = small_model()
    model.backend, gains = Backend(), model.layers[0].attn_norm.weight

    def loss(weight):
        model.layers[0].attn_norm.weight = weight
        return model(TOKENS[:, :30], model.make_cache()).square().mean()

    want = mx.grad(loss)(gains)
    monkeypatch.setattr(runner, "THROTTLED_FROM", 20)
    assert worst(mx.grad(loss)(gains), want) < 1e-5
