"""What a model says to arguments that it cannot run on."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from launch_count import mlx_launches
from small_model import small_model, small_model_41, worst

import dsv4_mlx


@pytest.fixture(params=[small_model, small_model_41])
def model(request):
    return request.param(**({"num_hash_layers": 1} if request.param is small_model else {}))


@pytest.mark.parametrize("wrong", [64, -100, 2**40])
@pytest.mark.parametrize("read", [None, 0, 3])
def test_an_id_outside_the_vocabulary_raises_and_leaves_the_cache_alone(model, wrong, read):
    cache = None if read is None else model.make_cache()
    if read:
        model(mx.array([[1] * read]), cache)
    with pytest.raises(dsv4_mlx.Error, match=f"no token id {wrong}: .* 0 to 63"):
        model(mx.array(np.array([[0, wrong]])), cache)
    assert cache is None or cache[0].offset == read


def test_a_lazy_prompt_is_checked_too(model):
    with pytest.raises(dsv4_mlx.Error, match="no token id 64"):
        model(mx.arange(60, 65)[None], model.make_cache())


def test_a_decode_step_does_not_wait_for_its_token_and_never_reads_outside_a_table():
    model = small_model(num_hash_layers=1)
    cache = model.make_cache()
    model(mx.array([[1], [1]]), cache)
    tokens = mx.array([[1], [1 << 29]]) * 2
    logits = model(tokens, cache)
    assert mlx_launches(tokens) == {"Multiply": 1}
    assert mx.isnan(logits[1]).all()
    assert worst(logits[0], model(mx.array([[1, 2]]))[0, 1:]) < 1e-4


@pytest.mark.parametrize("tokens", ["hi", None, [["a"]], [[1], [1, 2]], [1, 2], [[1.5]], [[]], {}])
def test_what_is_not_token_ids_is_refused(tokens):
    with pytest.raises(dsv4_mlx.Error, match=r"token ids of shape \[batch, tokens\]"):
        small_model(num_hidden_layers=1)(tokens)


@pytest.mark.parametrize("cache", ["x", 3, [], [None], {}])
def test_what_is_not_a_cache_is_refused(cache):
    with pytest.raises(dsv4_mlx.Error, match="make_cache"):
        small_model(num_hidden_layers=1)(mx.array([[1]]), cache)


def test_a_lazy_model_on_another_thread_says_what_to_do_and_is_not_harmed():
    model = dsv4_mlx.load_model(lazy=True)

    def call():
        return np.array(model(mx.array([[1]])))

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(dsv4_mlx.Error, match="another thread"):
            pool.submit(call).result()
        assert np.array_equal(call(), pool.submit(call).result())
