"""`dsv4 convert --gguf-path`, and its quantisers."""

import json
import os

import gguf
import mlx.core as mx
import numpy as np
import pytest
from checkpoints import tiny

import dsv4_mlx
from dsv4_mlx.checkpoint.gguf_model import keys_of
from dsv4_mlx.checkpoint.slots import slots_of
from dsv4_mlx.checkpoint.tensors import Tensor
from dsv4_mlx.cli import main
from dsv4_mlx.config.presets import FLASH, PRESETS
from dsv4_mlx.convert import gguf_recipe, importance, to_gguf
from dsv4_mlx.convert.blocks import QUANTIZERS
from dsv4_mlx.formats.matrix import Dense, Matrix
from dsv4_mlx.layers.linear import matrix_of
from dsv4_mlx.models.registry import make_model
from dsv4_mlx.text.releases import V4_0731

SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "compress_ratios": [0, 4, 0]}
TEXT = "The café was shut.\nSo they went home,\nthe long way.\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("source") / "modèle-0731", **SIZES)


@pytest.fixture(scope="module")
def command(source):
    (text := source.parent / "text.txt").write_text(TEXT, encoding="utf-8")
    return ["convert", f"--model={source}", f"--calibrate={text}", "--gguf-path"]


@pytest.fixture(scope="module")
def written(command, tmp_path_factory):
    path = tmp_path_factory.mktemp("out") / "new" / "q2 [é].gguf"
    assert main([*command, str(path)]) == 0
    assert os.listdir(path.parent) == [path.name]
    return path


@pytest.fixture
def refused(capsys):
    def run(cause, *words):
        assert main([str(word) for word in words]) == 2
        assert cause in capsys.readouterr().err

    return run


def weighted_error(name, values, weights, given):
    blocks = np.array(QUANTIZERS[name](mx.array(values), mx.array(given)))
    got = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(values.shape)
    return (weights * (got - values) ** 2).sum() / (weights * values**2).sum()


# The limits are llama.cpp's errors on these matrices (build 9222, by `benchmarks/ggml.py`).
@pytest.mark.parametrize(
    ("name", "even", "uneven"),
    [("Q8_0", 2.89e-05, 2.94e-05), ("Q2_K", 0.0735, 0.057), ("IQ2_XXS", 0.119, 0.0889)],
)
def test_the_weighted_error_is_within_5_percent_of_llama_cpp_s(name, even, uneven):
    rng, ones = np.random.RandomState(0), np.ones(1024, "f4")
    values, weights = 0.02 * rng.randn(16, 1024).astype("f4"), np.exp(rng.randn(1024).astype("f4"))
    assert weighted_error(name, values, ones, ones) <= 1.05 * even
    assert weighted_error(name, values, weights, weights) <= 1.05 * uneven


@pytest.mark.parametrize("name", QUANTIZERS)
def test_blocks_do_not_shrink(name):
    values = 0.02 * np.random.RandomState(0).randn(8, 256).astype("f4")
    blocks = np.array(QUANTIZERS[name](mx.array(values), mx.ones(256)))
    got = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(values.shape)
    assert np.linalg.norm(got, axis=1) == pytest.approx(np.linalg.norm(values, axis=1), rel=3e-3)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_zeros_constants_and_lone_values(name):
    weights = gguf_recipe.weights_of(np.zeros(256, "f4"))
    blocks = np.array(QUANTIZERS[name](mx.zeros((1, 256)), mx.array(weights)))
    assert not gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).any()
    for row in (np.full(256, 0.5), np.full(256, -300), np.linspace(1, 2, 256)):
        assert weighted_error(name, row[None].astype("f4"), weights, weights) < 0.01
    assert weighted_error(name, np.eye(1, 256, dtype="f4"), weights, weights) < 0.7


def test_the_file_holds_the_source_s_values_for_us_and_the_gguf_package(source, written):
    before, after = (dsv4_mlx.load_model(path, dtype="float32") for path in (source, written))
    assert after.config == before.config
    theirs = {tensor.name: tensor for tensor in gguf.GGUFReader(written).tensors}
    limits = {"IQ2_XXS": 0.42, "Q2_K": 0.36, "Q8_0": 0.01, "F16": 1e-3, "F32": 0, "I32": 0}

    def values(model, path):
        for part in path.split("."):
            model = model[int(part)] if part.isdigit() else model[part]
        if isinstance(model, mx.array):
            return np.array(model.astype(mx.float32))
        matrix = matrix_of(model)
        return np.array(model.weight.astype(mx.float32) if matrix is None else matrix.dequantize())

    for slot in slots_of(make_model(before.config)):
        listed = gguf_recipe.tensor_of(slot)
        tensor, want, got = (
            theirs.pop(listed.name),
            *(values(m, slot.path) for m in (before, after)),
        )
        data = (
            tensor.data
            if listed.type == "I32"
            else gguf.dequantize(tensor.data, tensor.tensor_type)
        )
        assert np.array_equal(data.reshape(got.shape), got), slot.path
        assert np.linalg.norm(got - want) <= limits[listed.type] * np.linalg.norm(want), slot.path
    assert not theirs
    assert np.corrcoef(tiny.logits(before).ravel(), tiny.logits(after).ravel())[0, 1] > 0.9


def test_the_tokenizer_and_the_chat_format_are_kept(source, written):
    before, after = (dsv4_mlx.load(path, lazy=True)[1] for path in (source, written))
    assert after.encode(TEXT) == before.encode(TEXT)
    assert (after.bos_token_id, after.eos_token_ids) == (0, {1})
    assert after.chat_template.release is V4_0731


def test_flash_gets_the_names_types_shapes_and_keys_of_ds4_s_file(shared_dir):
    theirs = json.loads((shared_dir / "formats/manifests/gguf-ds4-flash-q2.json").read_text())
    listed = [gguf_recipe.tensor_of(slot) for slot in slots_of(make_model(FLASH))]
    assert {(t.name, t.type, t.shape[::-1]) for t in listed} == {
        (t["name"].format(L=layer), t["dtype"], tuple(t["shape"]))
        for t in theirs["tensors"]
        for layer in t.get("layers", [None])
    }
    assert sum(tensor.nbytes for tensor in listed) == theirs["tensor_bytes"]
    for key, value in keys_of(FLASH).items():
        kind, wanted = theirs["metadata"][key]
        first = value[0] if isinstance(value, list) else value
        assert value == wanted and (type(first) is float) == ("f32" in kind), key


def test_calibration_weights_the_experts_and_nothing_else(source, written, tmp_path):
    assert main(["convert", f"--model={source}", f"--gguf-path={tmp_path}/plain.gguf"]) == 0
    plain, calibrated = (gguf.GGUFReader(p).tensors for p in (tmp_path / "plain.gguf", written))
    for a, b in zip(plain, calibrated, strict=True):
        assert np.array_equal(a.data, b.data) != ("_exps" in a.name)


def test_a_stopped_conversion_resumes(command, written, tmp_path, refused, monkeypatch):
    monkeypatch.setattr(gguf_recipe, "_SLAB", 1 << 15)
    path, names, stop = tmp_path / "m.gguf", [], "blk.1.ffn_up_exps.weight"

    def encode(matrix, tensor, squares):
        names.append(tensor.name)
        for data in gguf_recipe.encode(matrix, tensor, squares):
            yield data
            if tensor.name == stop:
                raise KeyboardInterrupt

    monkeypatch.setattr(to_gguf, "encode", encode)
    assert main([*command, str(path)]) == 130
    assert not path.exists()
    refused("another text", *command[:2], "--gguf-path", path)
    before, stop = names.copy(), None
    monkeypatch.delattr(importance, "measure")
    assert main([*command, str(path)]) == 0
    assert [name for name in names[len(before) :] if name in before] == before[-1:]
    assert path.read_bytes() == written.read_bytes()


def test_refusals(source, command, written, tmp_path, refused):
    out = tmp_path / "m.gguf"
    refused("already exists", *command, written)
    refused("inside the source", *command, source / "m.gguf")
    refused("does not end in .gguf", *command, tmp_path / "m")
    refused("Leave out --q-bits", *command, out, "--q-bits=2")
    refused("is a GGUF", *command, out, "--model", written)
    refused("128 columns", "convert", "--gguf-path", out)
    with pytest.raises(dsv4_mlx.Error, match=r"not V4\.1"):
        to_gguf.check_config(PRESETS["v41"])
    other = tiny.make(tmp_path / "other", **SIZES)
    tiny.edit_json(other / "tokenizer.json", normalizer={"type": "Lowercase"})
    refused("does not split text", *command, out, "--model", other)
    assert os.listdir(tmp_path) == ["other"]


def test_weights_that_are_not_finite_are_refused():
    matrix = Matrix(Dense(mx.float32), (mx.full((1, 32), mx.nan),))
    with pytest.raises(dsv4_mlx.Error, match="for t are not finite"):
        list(gguf_recipe.encode(matrix, Tensor("t", "Q8_0", (1, 32), 34)))
