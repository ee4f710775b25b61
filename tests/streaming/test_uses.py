"""A streamed model works wherever a resident one does, or is refused by name."""

import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
import streamed
from mlx_lm.tuner.utils import linear_to_lora_layers
from streamed import same, tokens

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.cli import main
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
        names = ["layers.*.ffn.experts", "layers.*.ffn.output"]
        with dsv4_mlx.steer(model, direction), dsv4_mlx.record(model, *names) as trace:
            logits = model(tokens(5))
        return logits, trace["layers.2.ffn.experts"], trace["layers.2.ffn.output"]

    assert all(map(same, run(streamed.load(folder, 3)), run(resident)))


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
    assert "% of experts in memory" in capsys.readouterr().out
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
