"""`record`: the values are the model's own, and watching changes nothing."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx import Error, record
from dsv4_mlx.cache import layer as layer_cache
from dsv4_mlx.cache import trim
from dsv4_mlx.explore import names

LENGTH = 270
TOKENS = mx.array([some_tokens(LENGTH)])
PARTS = ("window", "compressed", "sink")


@pytest.fixture(scope="module")
def model():
    return small_model(n_routed_experts=4)


def feed(model, tokens, sizes):
    cache, logits, at = model.make_cache(), [], 0
    for size in itertools.cycle(sizes):
        if at >= tokens.shape[1]:
            return np.concatenate(logits, axis=1)
        logits.append(np.array(model(tokens[:, at : at + size], cache)))
        at += size


def recorded(model, tokens, sizes):
    with record(model, "*") as trace:
        logits = feed(model, tokens, sizes)
    return logits, {name: np.array(value) for name, value in trace.items()}


@pytest.fixture(scope="module")
def whole(model):
    return recorded(model, TOKENS, [LENGTH])[1]


def assert_same(got, want, limit=1e-4):
    assert list(got) == list(want)
    for name in want:
        if name.endswith("selected"):
            np.testing.assert_array_equal(np.sort(got[name]), np.sort(want[name]), name)
        elif name.endswith("compressed"):
            np.testing.assert_allclose(np.sort(got[name]), np.sort(want[name]), 0, limit, name)
        else:
            np.testing.assert_allclose(got[name], want[name], limit, limit, err_msg=name)


def assert_sums_to_one(values, layer):
    parts = [values.get(f"layers.{layer}.attn.weights.{part}") for part in PARTS]
    sums = [0 * parts[2] if part is None else part.sum(axis=-1) for part in parts[:2]]
    shares = np.stack([*sums, parts[2]], axis=-1)
    np.testing.assert_allclose(shares.sum(axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(values[f"layers.{layer}.attn.shares"], shares, atol=1e-6)


@pytest.mark.parametrize("round_trips", [False, True])
def test_logits_are_the_same_with_and_without(round_trips):
    model, sizes = small_model(round_trips), [126, 1, 1, 1, 141]
    np.testing.assert_array_equal(recorded(model, TOKENS, sizes)[0], feed(model, TOKENS, sizes))
    with record(model, "*"):
        uncached = model(TOKENS)
    assert mx.array_equal(uncached, model(TOKENS))


def test_on_the_kernels(golden, prefill_kernels):
    # The variants that the goldens' tests build too.
    model = dsv4_mlx.load_model(
        golden("flash").folder, dtype=mx.float32, round_trips=False, backend="reference"
    )
    tokens, sizes = mx.array(golden("flash").arrays["tokens"][:10])[None], [9, 1]
    want = recorded(model, tokens, sizes)[1]
    model.backend = prefill_kernels
    logits, got = recorded(model, tokens, sizes)
    # On a GPU the decode step is compiled only when nothing watches, and fusing moves roundings.
    limit = 1e-5 if prefill_kernels.compiles else 0
    np.testing.assert_allclose(logits, feed(model, tokens, sizes), limit, limit)
    assert model.backend is prefill_kernels and not prefill_kernels.fallbacks
    assert_same(got, want, 1e-3)
    for layer in range(len(model.layers)):
        assert_sums_to_one(got, layer)


@pytest.mark.parametrize("layer", range(3))
def test_attention_weights_and_the_sink_sum_to_one(whole, layer):
    assert_sums_to_one(whole, layer)
    window = whole[f"layers.{layer}.attn.weights.window"][0, :, 0]
    # The last column is the token itself, and there is nothing before the first token.
    exists = np.arange(LENGTH)[:, None] + np.arange(-127, 1) >= 0
    np.testing.assert_array_equal(window > 0, exists)


def test_the_picks_are_the_best_scores_among_complete_rows(whole):
    scores, picks = whole["layers.0.attn.index_scores"][0], whole["layers.0.attn.selected"][0]
    weights = whole["layers.0.attn.weights.compressed"][0, :, 0]
    assert picks.shape == (LENGTH, 16) and picks.dtype == np.int32
    np.testing.assert_array_equal(weights > 0, picks >= 0)
    for position in range(LENGTH):
        rows, picked = (position + 1) // 4, picks[position][picks[position] >= 0]
        assert np.isfinite(scores[position]).sum() == rows
        best = np.sort(scores[position, :rows])[-16:]
        np.testing.assert_array_equal(np.sort(scores[position, picked]), best)


def test_pooling_weights_share_out_each_channel(whole):
    for name, shape in {
        "layers.0.attn.pooling": (1, LENGTH // 4, 8, 128),
        "layers.0.attn.index_pooling": (1, LENGTH // 4, 8, 128),
        "layers.1.attn.pooling": (1, 2, 128, 128),
    }.items():
        assert whole[name].shape == shape
        np.testing.assert_allclose(whole[name].sum(axis=2), 1, atol=1e-5)
    assert not whole["layers.0.attn.pooling"][0, 0, :4].any()
    assert not np.allclose(whole["layers.0.attn.pooling"], whole["layers.0.attn.index_pooling"])


def test_outputs_and_mixes_rebuild_the_streams(whole):
    streams = whole["layers.0.streams"]
    for sublayer in ("layers.1.attn", "layers.1.ffn"):
        mix, write, output = (whole[f"{sublayer}.{part}"] for part in ("mix", "write", "output"))
        streams = np.einsum("btij,btid->btjd", mix, streams) + write[..., None] * output[:, :, None]
    np.testing.assert_allclose(streams, whole["layers.1.streams"], atol=1e-4)


def test_experts_and_their_weights(whole):
    experts = whole["layers.2.ffn.experts"]
    assert set(experts.ravel()) == {0, 1, 2, 3} and (experts[..., 0] != experts[..., 1]).all()
    np.testing.assert_allclose(whole["layers.2.ffn.expert_weights"].sum(axis=-1), 1.5, 1e-5)


def test_calls_join_as_if_they_were_one(model, whole, monkeypatch):
    # The indexer then also works in several dispatches.
    monkeypatch.setattr(layer_cache, "_SCORES_PER_DISPATCH", 1 << 12)
    assert_same(recorded(model, TOKENS, [3, 1, 122, 1, 1, 1, 140])[1], whole)


def test_around_mlx_lm(model, whole):
    with record(model, "layers.*.attn.selected", "layers.2.streams") as trace:
        steps = generate_step(TOKENS[0, :100], model, max_tokens=5, prefill_step_size=64)
        made = [token for token, _ in steps]
    assert list(trace) == ["layers.0.attn.selected", "layers.2.streams"]
    assert trace.tokens.tolist() == [TOKENS[0, :100].tolist() + made]
    assert trace.positions.tolist() == [list(range(105))]
    got = np.array(trace["layers.2.streams"])
    np.testing.assert_allclose(got[:, :100], whole["layers.2.streams"][:, :100], atol=1e-4)


def test_padding_in_a_ragged_batch_is_marked(model, whole):
    generator = BatchGenerator(model, max_tokens=1)
    generator.insert([TOKENS[0, :9].tolist(), TOKENS[0, :22].tolist()])
    with record(model, "layers.0.streams", "layers.0.attn.pooling") as trace:
        while generator.next_generated():
            pass
    generator.close()
    positions, streams = np.array(trace.positions), np.array(trace["layers.0.streams"])
    assert (positions < 0).any() and not streams[positions < 0].any()
    for row, length in enumerate((9, 22)):
        got = streams[row, positions[row] >= 0][:length]
        np.testing.assert_allclose(got, whole["layers.0.streams"][0, :length], atol=1e-4)
        got = np.array(trace["layers.0.attn.pooling"])[row, : length // 4]
        np.testing.assert_allclose(got, whole["layers.0.attn.pooling"][0, : length // 4], atol=1e-4)


def test_a_trimmed_cache_catches_up_unrecorded(model):
    cache = model.make_cache()
    model(TOKENS[:, :80], cache)
    trim(cache, 40)
    with record(model, "layers.0.streams") as trace:
        model(TOKENS[:, 40:43], cache)
    assert trace.positions.tolist() == [[40, 41, 42]]


def test_nothing_stays_attached(model):
    backend = model.backend
    with pytest.raises(KeyboardInterrupt), record(model, "*") as trace:
        model(TOKENS[:, :5])
        raise KeyboardInterrupt
    assert model.backend is backend
    model(TOKENS[:, :5])
    assert trace.tokens.shape == (1, 5)


def test_blocks_nest_and_close_in_any_order(model):
    backend, blocks = model.backend, [record(model, "layers.0.streams") for _ in range(2)]
    first, second = (block.__enter__() for block in blocks)
    for block in blocks:
        model(TOKENS[:, :3])
        block.__exit__(None, None, None)
    assert (first.tokens.size, second.tokens.size) == (3, 6) and model.backend is backend


def test_the_budget_stops_a_call_and_loses_nothing(model):
    cache = model.make_cache()
    with record(model, "layers.*.streams", max_bytes=100_000) as trace:
        model(TOKENS[:, :10], cache)
        with pytest.raises(Error, match=r"budget of 100\.0 kB.*layers\.\*\.streams.*first 10 tok"):
            model(TOKENS[:, 10:20], cache)
        assert cache[0].offset == 10
        model(TOKENS[:, 10:12], cache)
    assert trace.positions.tolist() == [list(range(12))]
    assert trace.nbytes == sum(value.nbytes for value in trace.values()) <= 100_000


def test_gradients_pass_through_a_recording(model):
    loss = nn.value_and_grad(model, lambda: model(TOKENS[:, :6]).square().mean())
    with record(model, "layers.0.streams") as trace:
        got = loss()[1]["embed"]["weight"]
    assert mx.allclose(got, loss()[1]["embed"]["weight"], atol=1e-6) and trace.tokens.size == 6


def test_names_follow_the_layer_plan(model, whole):
    assert names(model) == list(whole)
    assert names(model, "*.pooling") == ["layers.0.attn.pooling", "layers.1.attn.pooling"]
    assert names(model, "layers.[12].streams") == ["layers.1.streams", "layers.2.streams"]


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (["layers.*.attn.selcted"], {}, r"Did you mean 'layers\.\*\.attn\.selected'"),
        (["selected"], {}, r"Did you mean 'layers\.\*\.attn\.selected'"),
        (["*", "layers.1.attn.selected"], {}, r"Did you mean 'layers\.0\.attn\.selected'"),
        ([], {}, "Say what to record"),
        ([["*"]], {}, "its own argument"),
        (["*"], {"max_bytes": "2GB"}, "positive number"),
    ],
)
def test_mistakes_are_refused_with_a_next_step(model, patterns, options, message):
    with pytest.raises(Error, match=message):
        record(model, *patterns, **options)


def test_mistakes_with_the_model_and_the_trace(model):
    with pytest.raises(Error, match="load returns a pair"):
        record((model, None), "*")
    with record(model, "layers.0.streams") as trace:
        pass
    with pytest.raises(Error, match="empty"):
        trace["layers.0.streams"]
    with pytest.raises(Error, match=r"did you mean 'layers\.0\.streams'"):
        trace["layers.1.streams"]
    assert trace.get("layers.1.streams") is None
