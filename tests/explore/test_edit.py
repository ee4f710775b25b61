"""`edit`: the model goes on from the edited value, in every way of running it."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from session_tools import cold, reply_to
from small_model import References, small_model, small_model_41, some_tokens, worst

from dsv4_mlx import Error, Session, edit, load_model, record, steer
from dsv4_mlx.explore import names
from dsv4_mlx.explore.catalog import KINDS, split

TOKENS, OTHER = (mx.array([some_tokens(9, seed)]) for seed in (0, 1))
PROMPT = some_tokens(40)


def same(value, positions):
    return value


def zero(value, positions):
    return value * 0


def at_odd_positions(value, positions):
    return mx.where(positions[..., None, None] % 2 == 1, 0, value)


def taken_from(trace):
    return {name: lambda *_, name=name: trace[name] for name in trace}


def prefill_and_step(model):
    cache = model.make_cache()
    return mx.concatenate([model(TOKENS, cache), model(TOKENS[:, :1], cache)], axis=1)


@pytest.fixture(scope="module")
def model():
    return small_model(n_routed_experts=4, index_topk=4)


def test_the_identity_changes_nothing(anywhere):
    want = prefill_and_step(anywhere)
    with edit(anywhere, {"*": same}):
        got = prefill_and_step(anywhere)
    assert mx.array_equal(got[:, :-1], want[:, :-1])
    # On a GPU only the plain step is compiled, and fusing moves roundings.
    assert worst(got, want) <= (1e-5 if anywhere.backend.compiles else 0)


@pytest.mark.parametrize("make", [small_model, small_model_41])
def test_the_identity_changes_nothing_in_bfloat16_with_quantised_rows(make):
    model = make(round_trips=True, dtype=mx.bfloat16)
    want = prefill_and_step(model)
    with edit(model, {"*": lambda value, _: value * 1}):
        assert mx.array_equal(prefill_and_step(model), want)


def test_patching_the_streams_gives_the_source_s_logits(anywhere):
    # V4.1's layer 1 has Engram, and its later layers attend to rows that layer 2 writes.
    lagged = anywhere.config.plan(0).lagged
    layer = 1 if lagged else anywhere.config.num_hash_layers - 1
    state = [f"layers.{layer}.streams", *[f"layers.{layer}.ffn.read"] * lagged]
    with record(anywhere, *state) as trace:
        want = anywhere(TOKENS)
    with edit(anywhere, taken_from(trace)):
        assert worst(anywhere(OTHER), want) < 1e-5
    assert worst(anywhere(OTHER), want) > 0.1


def test_every_name_that_is_not_a_view_reaches_the_logits_and_the_trace(variant):
    def change(value, positions):
        if value.dtype != mx.int32:
            return 1 - value
        return mx.where(value[..., :1] < 0, value, 0)

    tokens = mx.array([some_tokens(72)])  # Long enough for the indexer to have a choice.
    with record(variant, "*") as before:
        want = variant(tokens)
    first = {split(name)[1]: name for name in reversed(names(variant))}
    for kind, name in first.items():
        if not KINDS[kind].edit_instead:
            count = 72 if kind == "attn.index_scores" else 8
            with record(variant, name) as trace, edit(variant, {name: change}):
                assert worst(variant(tokens[:, :count]), want[:, :count]) > 1e-3, name
            was = before[name][tuple(map(slice, trace[name].shape))]
            changed = mx.where(mx.isinf(was), was, change(was, None))
            np.testing.assert_allclose(trace[name], changed, atol=1e-4, err_msg=name)


def test_ablating_a_head_or_an_expert_equals_zeroing_its_weights():
    model = small_model()

    def first_head(value, positions):
        value[:, :, 0] = 0
        return value

    with edit(model, {"layers.0.attn.heads": first_head, "layers.1.ffn.shared_output": zero}):
        got = model(TOKENS)
    model.layers[0].attn.wo_a.weight[0] = 0  # Each head has an output group of its own here.
    model.layers[1].ffn.shared_experts.w2.weight *= 0
    assert worst(got, model(TOKENS)) < 1e-5


def test_forced_experts_get_the_router_s_weights_for_them(model):
    forced = {"layers.0.ffn.experts": lambda value, _: 0 * value + mx.array([3, 1])}
    with edit(model, forced), record(model, "layers.0.ffn.*") as trace:
        model(TOKENS)
    ffn = {name.removeprefix("layers.0.ffn."): np.array(value) for name, value in trace.items()}
    scores = np.sqrt(np.logaddexp(ffn["router_logits"], 0))[..., [3, 1]]
    weights = 1.5 * scores / scores.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(ffn["expert_weights"], weights, 1e-5)
    routed = np.einsum("btu,btud->btd", weights, ffn["expert_outputs"])
    np.testing.assert_allclose(ffn["output"], routed + ffn["shared_output"], atol=1e-5)


def test_forced_choices_give_the_references_logits_on_the_kernels(golden, prefill_kernels):
    model = load_model(
        golden("flash").folder, dtype=mx.float32, round_trips=False, backend="reference"
    )
    plain = prefill_and_step(model)
    edits = {
        # Out of order, with a gap and a repeat, as no top-k would give them.
        "*.attn.selected": lambda picks, _: mx.where(mx.arange(picks.shape[-1]) % 2, picks, -1)[
            ..., mx.array([0, 0, 1, 1, *range(4, picks.shape[-1])])
        ],
        "*.ffn.experts": lambda experts, _: experts // 2,
        "*.attn.rows": lambda rows, _: -rows,
        "*.ffn.expert_outputs": at_odd_positions,
    }
    with edit(model, edits):
        want = prefill_and_step(model)
        model.backend = prefill_kernels
        assert worst(prefill_and_step(model), want) < 1e-4 < worst(plain, want)


def test_a_row_s_position_is_that_of_the_token_that_completes_it(model):
    seen, cache = [], model.make_cache()

    def note(rows, positions):
        seen.extend(positions[0].tolist())
        return rows

    with edit(model, {"layers.0.attn.rows": note}):
        for part in (PROMPT[:6], PROMPT[6:7], PROMPT[7:8], PROMPT[8:13]):
            model(mx.array([part]), cache)
    assert [position for position in seen if position >= 0] == [3, 7, 11]


def test_mlx_lm_and_a_session_generate_under_the_edit(variant, monkeypatch):
    monkeypatch.setattr(variant, "backend", References())  # It would compile decode steps.
    with edit(variant, {"*.attn.heads": at_odd_positions}):
        steps = generate_step(mx.array(PROMPT), variant, max_tokens=4, prefill_step_size=27)
        reply, logprobs = zip(*steps, strict=True)
        assert reply_to(Session(variant, None), PROMPT, 4) == list(reply)
        logits = variant(mx.array([PROMPT + list(reply[:-1])]))[0, -4:]
    assert worst(mx.stack(logprobs), logits - mx.logsumexp(logits, -1, keepdims=True)) < 1e-5
    assert cold(variant, PROMPT, list(reply)) != list(reply)


def test_drafts_are_verified_under_the_edit():
    model = small_model(mtp=True)
    session = Session(model, None, draft=True)
    with edit(model, {"*.attn.heads": at_odd_positions}):
        reply = reply_to(session, PROMPT, 6)
        assert session.stats.drafted and reply == cold(model, PROMPT, reply)


def test_each_row_of_a_ragged_batch_has_its_own_positions(model):
    prompts, replies = [PROMPT[:9], PROMPT[:22]], [[], []]
    with edit(model, {"*.attn.heads": at_odd_positions, "*.attn.selected": same}):
        generator = BatchGenerator(model, max_tokens=3)
        generator.insert(prompts)
        while responses := generator.next_generated():
            for response in responses:
                replies[response.uid].append(response.token)
        generator.close()
        assert replies == [cold(model, *pair) for pair in zip(prompts, replies, strict=True)]


def test_a_cache_made_under_an_edit_is_not_reused_without_it(model, tmp_path):
    session, prompt = Session(model, None, tmp_path / "caches"), some_tokens(300)

    def cached():
        session.generate(prompt, max_tokens=0)
        return session.stats.cached_tokens

    block = edit(model, {"layers.0.attn.output": zero})
    with block:
        assert (cached(), cached()) == (0, 299)
        session.save(tmp_path / "edited")
    assert not list((tmp_path / "caches").glob("*.safetensors"))
    with pytest.raises(Error, match="other steering or edits"):
        session.load(tmp_path / "edited")
    assert cached() == 0
    with block:  # Its function may have come to do something else.
        assert cached() == 0


def test_blocks_apply_in_the_order_of_entering_and_a_trace_shows_the_result(model):
    name, ones = "layers.0.ffn.output", {0: np.ones(128)}
    with (
        record(model, name) as trace,
        edit(model, {name: zero, "*.ffn.output": lambda value, _: np.array(value) + 2}),
        steer(model, ones, add=True),
        edit(model, {name: lambda value, _: 5 * value}),
    ):
        model(TOKENS)
    assert (trace[name] == 15).all()


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("layers.0.streams", lambda v, _: v[0], r"shape \[9, 4, 128\].*\[1, 9, 4, 128\]"),
        ("layers.0.streams", lambda v, _: None, "returned None"),
        ("layers.0.streams", lambda v: v, "function of the value and its positions"),
        ("layers.0.streams", mx.zeros(3), "function of the value and its positions"),
        ("layers.0.ffn.experts", lambda v, _: v * 0 + 4, "expert 4 .* from 0 to 3"),
        ("layers.0.ffn.experts", lambda v, _: v * 0 - 1, "set its ffn.expert_weights to 0"),
        ("layers.0.ffn.experts", lambda v, _: np.array(v, "i8") + 2**32, "from 0 to 3"),
        ("layers.0.ffn.experts", lambda v, _: v * 1.0, "Return integers"),
        ("layers.0.attn.selected", zero, "row 0 for position 0.* future"),
        ("layers.0.attn.selected", lambda v, _: mx.where(v < 0, v, v + 1), "position 3.*0 to 0"),
        ("layers.0.attn.selected", lambda v, _: v - 1, "does not exist"),
        ("layers.0.ffn.router_logits", lambda v, _: v * mx.nan, "NaN"),
        ("*.attn.weights.*", same, "only a view.*attn.heads"),
        ("layers.0.attn.head", same, "Did you mean 'layers.0.attn.heads'"),
    ],
)
def test_mistakes_are_refused_and_leave_the_cache_alone(model, name, function, message):
    cache = model.make_cache()
    with pytest.raises(Error, match=message), edit(model, {name: function}):
        model(TOKENS, cache)
    assert cache[0].offset == 0 and not model.hooks.salt
