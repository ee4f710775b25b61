"""A streamed model works wherever a resident one does, or is refused by name."""

import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import streamed
from checkpoints import tiny
from mlx_lm.tuner.utils import linear_to_lora_layers
from streamed import LAYER_BYTES, same, tokens

import dsv4_mlx
from dsv4_mlx import Error, Session
from dsv4_mlx.cli import main
from dsv4_mlx.engine.draft_length import DraftLength
from dsv4_mlx.engine.picker import Picker
from dsv4_mlx.engine.sampler import Sampler
from dsv4_mlx.streaming.model import Streaming


def test_mlx_lm_hands_over_a_prompt_whole(folder, monkeypatch):
    (model, tokenizer), lengths = dsv4_mlx.load(folder, expert_cache_gb=1e-4), []

    def note(self, tokens, cache, **_):
        lengths.append(tokens.shape[1])
        return mx.zeros((1, 1, 320)), None

    monkeypatch.setattr(type(model), "read", note)
    mlx_lm.generate(model, tokenizer, [5] * 16384, max_tokens=1)
    assert lengths[0] == 16383 < Streaming.prefill_tokens
    lengths.clear()
    mlx_lm.generate(model, tokenizer, [5] * 16384, max_tokens=1, prefill_step_size=9000)
    assert lengths[:2] == [9000, 7383]


def test_recording_and_steering(folder, resident):
    def run(model):
        direction = np.random.RandomState(0).standard_normal((3, 128)).astype(np.float32)
        names = ["layers.*.ffn.experts", "layers.*.ffn.expert_outputs"]
        with dsv4_mlx.steer(model, direction), dsv4_mlx.record(model, *names) as trace:
            logits = model(tokens(5))
        return logits, trace["layers.2.ffn.experts"], trace["layers.2.ffn.expert_outputs"]

    assert all(map(same, run(streamed.load(folder, 3)), run(resident)))


def test_an_edit_of_the_routing_brings_other_experts(folder, resident):
    def run(model):
        with dsv4_mlx.edit(model, {"layers.*.ffn.experts": lambda chosen, _: 15 - chosen}):
            return model(tokens(2), model.make_cache())

    assert same(run(streamed.load(folder, 8)), run(resident))


def test_a_doubtful_draft_is_not_worth_its_reads(folder, resident):
    streaming = streamed.load(folder, 2)
    assert (
        DraftLength.of(streaming).rate([1.0], 1, 1) < 1 < DraftLength.of(resident).rate([1.0], 1, 1)
    )


def test_eval_scores_as_it_does_resident(folder, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("It was a fine morning.")

    def loss(*flags):
        assert main(["eval", f"--model={folder}", f"--text={text}", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    assert loss("--expert-cache-gb=1e-4") == pytest.approx(loss(), rel=1e-3)


def test_bench_reports_the_reads(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dsv4_mlx.bench.measure.DECODE_STEPS", 2)
    flags = [f"--model={folder}", "--expert-cache-gb=2e-4", "--contexts=8"]
    assert main(["bench", *flags, f"--json={tmp_path / 'out.json'}"]) == 0
    assert "% expert cache hits" in capsys.readouterr().out
    reads = json.loads((tmp_path / "out.json").read_text())["results"][0]["decode_reads"]
    assert reads["hits"] + reads["misses"] == 2 * 3 * 2 and reads["wait_seconds"] > 0
    assert reads["bytes_read"] == reads["misses"] * streamed.EXPERT_BYTES


def test_what_cannot_work_is_refused_by_name(folder, tmp_path):
    model, lora = streamed.load(folder, 4), {"rank": 2, "scale": 1.0, "dropout": 0.0}
    with pytest.raises(Error, match=r"mx\.grad.*streams them from disk"):
        nn.value_and_grad(model, lambda: model(tokens(2)).sum())()
    with pytest.raises(Error, match="dsv4 convert"):
        model.save_weights(str(tmp_path / "weights.safetensors"))
    with pytest.raises(Error, match="Training a LoRA adapter needs the routed experts in memory"):
        linear_to_lora_layers(model, 1, lora)
    with pytest.raises(Error, match="Training needs the routed experts in memory"):
        model.train()(tokens(2))


@pytest.mark.parametrize("draft", [False, "auto"])
def test_a_session_reads_a_long_prompt_in_one_sweep(folder, resident, short_sweeps, draft):
    prompt, reports = tokens(97)[0].tolist(), []
    got, want = Session(streamed.load(folder, 20), None, draft=draft), Session(resident, None)
    got.generate(prompt, max_tokens=0, progress=lambda done, total: reports.append(done))
    assert reports == [0, 0, 32, 64, 97]
    stats = got.stats
    assert (stats.expert_misses, stats.expert_bytes_read) == (48, 3 * LAYER_BYTES)
    assert stats.expert_wait_seconds > 0 and "0% expert cache hits, 1.3 MB read" in str(stats)
    for session in (got, want):
        session.generate(prompt, max_tokens=5)
    assert got.tokens == want.tokens and got.stats.expert_hits > 0
    assert bool(got.stats.drafted) == bool(draft) and "experts" not in str(want.stats)


def test_the_server_s_scheduler_sweeps_too(folder, resident, short_sweeps):
    def replies(model):
        session, generations = Session(model, None, draft=False), []
        scheduler = session._scheduler(2)
        for count in (3, 140):
            prompt = session._encode(tokens(count, count)[0].tolist(), {})
            generations.append(session._generation(prompt, Picker(prompt.tokens, Sampler()), 3, ()))
            scheduler.add(generations[-1])
        while not all(each.finished for each in generations):
            scheduler.step()
        return [each.tokens for each in generations]

    model, passes = streamed.load(folder, 20), []
    with model.streaming.reporting(passes.append):
        assert replies(model) == replies(resident)
    assert passes == [0, 1 / 3, 2 / 3]


def test_a_cache_folder_serves_any_pool_and_opening_it_reads_no_expert(folder, tmp_path):
    Session(streamed.load(folder, 3), None, tmp_path / "kv").generate([5] * 40, max_tokens=0)
    model = streamed.load(folder, 9)
    session = Session(model, None, tmp_path / "kv")
    assert not model.streaming.counters().bytes_read
    session.generate([5] * 40, max_tokens=0)
    assert session.stats.cached_tokens == 39


def test_dspark_is_loaded_only_when_asked_for(tmp_path):
    folder = streamed.release(tmp_path, **tiny.DSPARK, dspark_noise_token_id=9)
    model, replies = streamed.load(folder, 12), []
    for draft in ("auto", True):
        (session := Session(model, None, draft=draft)).generate([5, 6, 7], max_tokens=5)
        assert bool(session.stats.drafted) == (draft is True)
        replies.append(session.tokens)
    assert replies[0] == replies[1]


def test_a_warm_up_reads_nothing_and_leaves_the_pool_alone(folder, short_sweeps, monkeypatch):
    def warm_up(model, *_):
        mx.eval([model(tokens(count), model.make_cache()) for count in (1, 70)])

    monkeypatch.setattr("dsv4_mlx.engine.session.warm_up", warm_up)
    session = Session(streamed.load(folder, 20), None)
    session._warm_up()
    store = session.model.streaming.store
    assert not (store.counters.bytes_read or store.usage.scores.any() or store.rehearsing)
