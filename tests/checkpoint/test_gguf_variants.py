"""GGUFs that were pruned by layer or cut in two, and the files published beside a model."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from checkpoints import gguf_files, tiny
from checkpoints.gguf_files import Listed
from small_model import worst

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.cli import main

METADATA = gguf_files.METADATA | {"deepseek4.block_count": 2, "deepseek4.hash_layer_count": 1}
TENSORS = [
    Listed("blk.1.exp_probs_b.bias", "F32", (16,)) if t.name.startswith("blk.1.ffn_gate_tid") else t
    for t in gguf_files.listing("ds4-q2", 320, layers=2)
]
BY_EXPERT = ("_exps", "gate_inp", "exp_probs")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "m.gguf"
    return gguf_files.write(path, METADATA, TENSORS, seed=1)


def pruned(whole, path, kept, **keys):
    """The first `kept` experts of layer 1, and all of the layer that routes by token id."""
    listed = [
        t._replace(shape=(*t.shape[:-1], kept))
        if t.name.startswith("blk.1.") and any(part in t.name for part in BY_EXPERT)
        else t
        for t in TENSORS
    ]
    gguf_files.write(path, METADATA | {f"deepseek4.{k}": v for k, v in keys.items()}, listed)
    data = {tensor.name: tensor.data for tensor in gguf.GGUFReader(whole).tensors}
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        tensor.data[:] = data[tensor.name][: len(tensor.data)]
    return path


@pytest.mark.parametrize("count", [16, [16, 12]])
def test_layers_with_different_numbers_of_experts(whole, tmp_path, count):
    model = dsv4_mlx.load_model(pruned(whole, tmp_path / "m.gguf", 12, expert_count=count))
    assert model.config.experts_by_layer == (16, 12)
    unpruned = dsv4_mlx.load_model(whole)
    gate, before = unpruned.layers[1].ffn.gate, tiny.logits(unpruned)
    gate.bias = mx.where(mx.arange(16) < 12, gate.bias, -1e9)
    want = tiny.logits(unpruned)
    assert worst(tiny.logits(model), want) < 1e-5 and worst(before, want) > 1e-2


def test_a_layer_with_too_few_experts_is_named(whole, tmp_path):
    with pytest.raises(Error, match=r"blk\.1\.ffn_gate_inp"):
        dsv4_mlx.load_model(pruned(whole, tmp_path / "m.gguf", 5))


def test_ds4_s_two_halves_load_from_either_or_their_folder(whole, tmp_path):
    first, second = (tmp_path / f"Pro-Layers{name}.gguf" for name in ("00-00", "-01-output"))
    late = [t for t in TENSORS if t.name.startswith(("blk.1.", "output"))]
    gguf_files.write(first, METADATA, [t for t in TENSORS if t not in late], seed=1)
    with pytest.raises(Error, match=f"{second.name} is missing"):
        dsv4_mlx.load_model(first)
    gguf_files.write(second, METADATA, [TENSORS[0], *late], seed=1)
    want = dsv4_mlx.load_model(whole)
    for source in (first, second, tmp_path):
        assert tiny.same_parameters(model := dsv4_mlx.load_model(source), want)
    assert np.array_equal(tiny.logits(model), tiny.logits(want))


def test_what_is_not_a_model_is_refused_by_its_name(whole, tmp_path):
    for architecture, cause in {
        "deepseek4-vision": "only a vision encoder",
        "deepseek41-vision": "only a vision encoder",
        "deepseek41-dspark": "only a drafter",
    }.items():
        path = gguf_files.write(tmp_path / "m.gguf", {"general.architecture": architecture}, [])
        with pytest.raises(Error, match=cause):
            dsv4_mlx.load_model(path)
    path = path.rename(tmp_path / "Q4.gguf.part1")
    for source in (path, tmp_path):
        with pytest.raises(Error, match=r"joined first.*cat Q4\.gguf\.part2 >> Q4\.gguf\.part1"):
            dsv4_mlx.load_model(source)


@pytest.mark.parametrize("words", [["fuse", "--model"], ["convert", "--hf-path"]])
def test_mlx_lm_s_writers_refuse_a_gguf(whole, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["mlx-lm", *words, str(whole)]) == 2
    assert f"mlx-lm's {words[0]} cannot use" in capsys.readouterr().err
