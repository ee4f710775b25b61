"""The logit lens, direct logit attribution and patching sweeps."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.tuner.lora import LoRALinear
from small_model import small_model, some_tokens, worst

from dsv4_mlx import Error, edit, load_model, record
from dsv4_mlx.explore import logit_attribution, logit_lens, patching_sweep

IDS = some_tokens(9)
CHANGED = [*IDS[:6], 1, *IDS[7:]]
TOKENS = mx.array([IDS])


def metric(logits):
    return logits[0, -1, 3] - logits[0, -1, 5]


@pytest.fixture(scope="module")
def model():
    return small_model()


def assert_adds_up(parts, want, limit=1e-4):
    total = parts.embed + (parts.engram + parts.attn + parts.ffn).sum()
    np.testing.assert_allclose([parts.logit, total], float(want), limit, limit)
    np.testing.assert_allclose(parts.heads.sum(axis=1), parts.attn, limit, limit)
    np.testing.assert_allclose(parts.experts.sum(axis=1) + parts.shared, parts.ffn, limit, limit)


def test_the_lens_ends_at_the_logits_and_attributions_sum_to_them(anywhere):
    with record(anywhere, "*.streams", "*.ffn.[rw]*") as trace:
        logits = anywhere(TOKENS)
    lens = logit_lens(trace, anywhere)
    assert lens.shape == (len(anywhere.layers), *logits.shape)
    assert worst(lens[-1], logits) < 1e-5 < worst(lens[-2], logits)
    assert_adds_up(logit_attribution(anywhere, IDS, 3, versus=5), metric(logits))


def test_the_lens_at_chosen_tokens(model):
    with record(model, "*.streams") as trace:
        model(mx.array([IDS, CHANGED]))
    every = np.array(logit_lens(trace, model))
    for tokens in (-1, slice(2, 4), [0, -2], mx.array([3]), np.int64(4), mx.array(4)):
        want = every[:, :, tokens if isinstance(tokens, slice) else np.array(tokens)]
        assert worst(logit_lens(trace, model, tokens), want) < 1e-5


@pytest.mark.parametrize(("name", "dtype"), [("flash", mx.bfloat16), ("v41-text", mx.float32)])
def test_attribution_with_quantised_weights(golden, name, dtype):
    model = load_model(golden(name).folder, dtype=dtype, backend="reference")
    parts = logit_attribution(model, IDS[:3], 3)
    assert_adds_up(parts, model(TOKENS[:, :3])[0, -1, 3], 0.03 if dtype == mx.bfloat16 else 1e-4)


def test_attribution_with_an_adapter_on_the_head():
    model = small_model()
    model.head = LoRALinear.from_base(model.head)
    model.head.lora_b = mx.full(model.head.lora_b.shape, 0.01)
    assert_adds_up(logit_attribution(model, TOKENS, 3), model(TOKENS)[0, -1, 3])


def test_a_part_that_is_ablated_is_credited_with_nothing(variant):
    def first(value, positions):
        value[:, :, 0] = 0
        return value

    with (
        edit(variant, {"layers.1.attn.heads": first, "layers.2.ffn.expert_weights": first}),
        record(variant, "layers.2.ffn.experts") as trace,
    ):
        parts = logit_attribution(variant, IDS, 3)
    assert np.argwhere(np.array(parts.heads) == 0).tolist() == [[1, 0]]
    assert np.flatnonzero(parts.experts[2]) == int(trace["layers.2.ffn.experts"][0, -1, 1])


def test_a_sweep_equals_patching_one_at_a_time(variant):
    sweep = patching_sweep(variant, IDS, CHANGED, metric, positions=[2, 6, -1])
    assert sweep.positions == [2, 6, 8] and sweep.scores.shape == (len(variant.layers), 3)
    np.testing.assert_allclose(sweep.recovered[-1], [0, 0, 1], atol=1e-3)

    with record(variant, "layers.1.*") as trace:
        assert sweep.source == float(metric(variant(TOKENS)))

    def patch(name):
        def at_6(value, positions):
            value[:, 6] = trace[name][:, 6]
            return value

        return at_6

    state = [name for name in trace if name.endswith(("streams", "ffn.read"))]
    with edit(variant, {name: patch(name) for name in state}):
        want = float(metric(variant(mx.array([CHANGED]))))
    assert float(sweep.scores[1, 1]) == pytest.approx(want, abs=1e-4) != sweep.unpatched


def test_a_sweep_takes_every_kind_of_name(variant):
    for pattern in ("embed", "layers.0.*", "*.attn.rows"):
        sweep = patching_sweep(variant, IDS[4:8], CHANGED[4:8], metric, pattern, positions=[3])
        assert mx.isfinite(sweep.scores).all()
    assert sweep.scores[0, 0] != sweep.unpatched


def lens_of(model, *patterns, other=None, tokens=0):
    with record(model, *patterns) as trace:
        model(TOKENS)
    return logit_lens(trace, other or model, tokens)


def attribution_under_patched_streams(model):
    with edit(model, {"layers.0.streams": lambda value, _: value}):
        logit_attribution(model, IDS, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: lens_of(m, "embed"), r'record\(model, "layers.\*.streams"\)'),
        (lambda m: lens_of(m, "*.streams", tokens=9), "from 0 to 8"),
        (lambda m: lens_of(m, "*.streams", other=small_model(vocab_size=32)), "another model"),
        (lambda m: logit_attribution(m, IDS, 64), "from 0 to 63"),
        (lambda m: logit_attribution(m, IDS, " she"), "tokenizer.encode"),
        (lambda m: logit_attribution(m, "text", 3), "tokenizer.encode"),
        (lambda m: logit_attribution(m, [IDS, IDS], 3), "one prompt"),
        (attribution_under_patched_streams, "cannot be split"),
        (lambda m: patching_sweep(m, IDS, IDS[1:], metric), "9 tokens and the other prompt 8"),
        (lambda m: patching_sweep(m, IDS, CHANGED, metric, positions=[9]), "from 0 to 8"),
        (lambda m: patching_sweep(m, IDS, CHANGED, 3), "function from the logits"),
        (lambda m: patching_sweep(m, IDS, IDS, metric).recovered, "nothing to recover"),
    ],
)
def test_mistakes_are_refused_with_a_next_step(model, call, message):
    with pytest.raises(Error, match=message):
        call(model)
