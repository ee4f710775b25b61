"""After `chat` or `serve` has started, no prompt needs a kernel that is not yet compiled."""

import mlx.core as mx
import pytest
from scripted import demo_tokenizer
from small_model import References, one_layer_model, small_model, small_model_41, some_tokens

import dsv4_mlx
from dsv4_mlx.backend import Target, checks
from dsv4_mlx.backend.dry_run import DryRun
from dsv4_mlx.backend.tuning import TABLES
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.engine import generation, picker, warm_up
from dsv4_mlx.engine.draft_length import MOST_DRAFTS
from dsv4_mlx.engine.sampler import Sampler
from dsv4_mlx.runner.runner import DECODE_TOKENS

MODELS = {
    "v4": lambda: small_model(True, mx.bfloat16),
    "drafting": lambda: small_model(True, mx.bfloat16, mtp=True),
    "v41": lambda: small_model_41(True, mx.bfloat16),
}


def dry(model, table, monkeypatch):
    """The set of the variants that get built. The model computes nothing."""
    model.backend, built = DryRun(Target("metal", TABLES[table])), set()
    monkeypatch.setattr(checks, "build", lambda _, op: built.add(op))
    for module in (generation, picker):
        # A dry run's logits are zeros, which would be refused.
        monkeypatch.setattr(module, "require_sound", lambda _: None)
    return built


@pytest.mark.parametrize(
    ("name", "table"), [("v4", "cuda"), ("drafting", "metal"), ("v41", "metal")]
)
def test_later_prompts_use_only_variants_that_were_built(name, table, monkeypatch):
    built = dry(model := MODELS[name](), table, monkeypatch)
    session = dsv4_mlx.Session(model, None)
    session._warm_up()
    assert not session.tokens
    for count in [*range(1, 21), 100, 5000]:
        session.generate(some_tokens(count, seed=count), max_tokens=5)
    for count in [1, 2, 7, 9, 100]:
        session.generate(session.tokens + some_tokens(count), max_tokens=5)
    assert len(built) > 20 and not set(model.backend.ops) - built


def test_a_server_s_batches_use_only_variants_that_were_built(monkeypatch):
    model = small_model(True, mx.bfloat16, mtp=True, vocab_size=len(demo_tokenizer()))
    built, session = dry(model, "metal", monkeypatch), dsv4_mlx.Session(model, demo_tokenizer())
    session._warm_up(3)
    scheduler, made = session._scheduler(3), []
    for count in (3, 20, 125):
        prompt = session._encode(some_tokens(count), {})
        made.append(session._generation(prompt, picker.Picker(prompt.tokens, Sampler()), 8, ()))
        scheduler.add(made[-1])
    while not all(each.finished for each in made):
        scheduler.step()
    assert [len(each.tokens) for each in made] == [11, 28, 133]
    assert not set(model.backend.ops) - built


@pytest.mark.parametrize("mtp", [False, True])
def test_the_passes_that_verify_drafts_are_traced(mtp, monkeypatch):
    model, traces = one_layer_model(mtp=mtp), []
    model.backend, forward = References(), type(model).forward
    monkeypatch.setattr(warm_up, "variants_of", lambda *_: [])
    monkeypatch.setattr(warm_up, "_trial_prompts", lambda _: [DECODE_TOKENS + 1])
    session = dsv4_mlx.Session(model, None)
    session._warm_up()
    monkeypatch.setattr(
        type(model), "forward", lambda *a, **k: traces.append(1) or forward(*a, **k)
    )
    cache = filled_cache(model, 40)
    for count in (DECODE_TOKENS, MOST_DRAFTS + 1):
        model.read(mx.zeros((1, count), mx.int32), cache)
    assert not traces
