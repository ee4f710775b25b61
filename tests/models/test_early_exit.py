"""V4.1's prompts stop after the encoder, and the answer is still that of the full pass."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from session_tools import cold, reply_to
from small_model import small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.cache.layout import SharedLayout
from dsv4_mlx.config.presets import V41
from dsv4_mlx.engine import session
from dsv4_mlx.errors import CacheWarning
from dsv4_mlx.hooks import Hook, Hooks
from dsv4_mlx.models.v41 import early_exit
from dsv4_mlx.models.v41.early_exit import lag
from dsv4_mlx.ops.cursor import RING_SLACK

PROMPT = some_tokens(400)


class Counting(Hook):
    """Counts the tokens that each layer's experts really compute, and not those left lazy."""

    salt = "an editor, since an observer would turn early exit off"

    def __init__(self, model):
        self.outputs, model.hooks = [], Hooks((self,))

    def wants(self, layer, kind):
        return kind == "ffn.output"

    def __call__(self, step, kind, value):
        self.outputs.append((step.layer, value))
        return value

    def computed(self, model, tmp_path):
        counts = Counter()
        for layer, output in self.outputs:
            mx.export_to_dot(str(tmp_path / "graph"), output)
            counts[layer] += output.shape[1] * ("->" not in (tmp_path / "graph").read_text())
        return [counts[layer] for layer in range(len(model.layers))]


@pytest.fixture(scope="module")
def full():
    return np.array(small_model_41()(mx.array([PROMPT])))[0]


def first_logprobs(model):
    return next(generate_step(mx.array(PROMPT), model, max_tokens=1, prefill_step_size=50))[1]


@pytest.mark.parametrize("on_kernels", [False, True])
def test_mlx_lm_gets_the_full_pass_s_logits(full, on_kernels, request):
    model = small_model_41()
    if on_kernels:
        model.backend = request.getfixturevalue("kernels")
    assert len(PROMPT) > 5 * lag(model)
    want = mx.array(full[-1]) - mx.logsumexp(mx.array(full[-1]))
    assert worst(first_logprobs(model), want) < 1e-5


@pytest.mark.parametrize("caller", ["mlx-lm", "session"])
@pytest.mark.parametrize(("mode", "tail"), [("exact", 70), ("bounded", 24), ("off", 400)])
def test_the_decoder_reads_only_the_tail(caller, mode, tail, tmp_path, monkeypatch):
    model = small_model_41()
    model.early_exit, counting = mode, Counting(model)
    if caller == "session":
        monkeypatch.setattr(session, "CHUNK", 50)
        reply_to(dsv4_mlx.Session(model, None), PROMPT, 1)
    else:
        first_logprobs(model)
    encoder, _, decoder, *_ = counting.computed(model, tmp_path)
    assert encoder >= len(PROMPT)
    assert tail <= decoder <= tail + RING_SLACK + 3


def test_higher_layers_read_less_of_the_tail(full, tmp_path, monkeypatch):
    monkeypatch.setattr(early_exit, "_SHED_EVERY", 1)
    model = small_model_41()
    counting, wanted, cache = Counting(model), {"hidden_layers": (2, 3)}, model.make_cache()
    want = model.read(mx.array([PROMPT[:300]]), **wanted)[1][:, -RING_SLACK:]
    counting.outputs.clear()
    model.read(mx.array([PROMPT[:300]]), cache, **wanted)
    assert worst(model.catch_up(cache, **wanted)[:, -RING_SLACK:], want) < 1e-4
    assert counting.computed(model, tmp_path)[2:] == [86, 86, 63]
    caches.trim(cache, RING_SLACK)
    assert worst(model(mx.array([PROMPT[284:290]]), cache)[0], full[284:290]) < 1e-4


def test_bounded_replay_is_only_close(full):
    model = small_model_41()
    model.early_exit = "bounded"
    want = mx.array(full[-1]) - mx.logsumexp(mx.array(full[-1]))
    assert 1e-5 < worst(first_logprobs(model), want) < 0.2


def test_a_call_still_returns_every_position(full):
    model = small_model_41()
    cache = model.make_cache()
    parts = [model(mx.array([PROMPT[at : at + 100]]), cache) for at in range(0, 400, 100)]
    assert cache[0].histories[0].deferred is not None
    assert worst(mx.concatenate(parts, axis=1)[0], full) < 1e-4


@pytest.mark.parametrize("trim", [0, 1, RING_SLACK, RING_SLACK + 1, 150])
def test_a_trim_straight_after_an_early_exit(full, trim):
    model = small_model_41()
    cache = model.make_cache()
    for at in range(0, 300, 50):
        model(mx.array([PROMPT[at : at + 50]]), cache)
    caches.trim(cache, trim)
    got = model(mx.array([PROMPT[300 - trim :][:3]]), cache)
    assert worst(got[0], full[300 - trim :][:3]) < 1e-4


def test_a_session_goes_on_from_disk(tmp_path):
    model = small_model_41()
    first = reply_to(dsv4_mlx.Session(model, None, tmp_path), PROMPT, 5)
    assert first == cold(model, PROMPT, first)
    later, prompt = dsv4_mlx.Session(model, None, tmp_path), PROMPT + some_tokens(40, seed=1)
    reply = reply_to(later, prompt, 5)
    assert later.stats.cached_tokens >= len(PROMPT) - 1 and reply == cold(model, prompt, reply)


def test_an_approximate_cache_is_not_taken_for_an_exact_one(tmp_path):
    model = small_model_41()
    model.early_exit = "bounded"
    reply_to(dsv4_mlx.Session(model, None, tmp_path), PROMPT, 1)
    model.early_exit = "exact"
    later = dsv4_mlx.Session(model, None, tmp_path)
    with pytest.warns(CacheWarning, match="other weights"):
        reply_to(later, PROMPT, 1)
    assert later.stats.cached_tokens == 0


def test_an_unknown_mode_is_refused():
    model = small_model_41()
    model.early_exit = "fast"
    with pytest.raises(dsv4_mlx.Error, match="exact, bounded, off"):
        first_logprobs(model)


def test_the_real_sizes():
    assert lag(random_model("v41", share_experts=True, lazy=True)) == 2541
    layouts = [SharedLayout.of(V41, plan, mx.bfloat16, round_trips=True) for plan in V41.plans]
    assert sum(layout.bytes_per_token for layout in layouts) <= 900
    assert [n for n, layout in enumerate(layouts) if layout.buffers] == [2, 8, 14, 20]


def test_engram_in_the_decoder_turns_early_exit_off():
    model = small_model_41(engram_layer_ids=[1, 3], engram_num_embeddings=[1000, 1000])
    tokens, cache = mx.array([PROMPT[:90]]), model.make_cache()
    assert model.early_exit == "off"
    model.early_exit = "exact"  # As the commands set it.
    want = model(tokens)
    model(tokens[:, :80], cache)
    assert worst(model(tokens[:, 80:], cache), want[:, 80:]) < 1e-4
    caches.trim(cache, 50)
    assert worst(model(tokens[:, 40:45], cache), want[:, 40:45]) < 1e-4
    model.layers[3].engram = None
    assert worst(model(tokens), want) > 1e-2
