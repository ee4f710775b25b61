"""What is wrong with a safetensors checkpoint is said by name."""

import json
import os
import re
import shutil
import struct

import mlx.core as mx
import numpy as np
import pytest
from checkpoints import tiny
from checkpoints.release import Tensor

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.checkpoint import memory
from dsv4_mlx.streaming.budget import Budget

SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def refused(source, *words, **options):
    with pytest.raises(Error) as caught:
        dsv4_mlx.load_model(source, **options)
    for word in words:
        assert word in str(caught.value)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard(folder, indexed, lazy):
    (folder / SHARD).unlink()
    if not indexed:
        (folder / tiny.INDEX).unlink()
    refused(folder, SHARD, "missing", lazy=lazy)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_shard_cut_short(folder, keep):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:keep])
    refused(folder, SHARD, "cut short", lazy=True)


def test_a_shard_that_shrinks_during_the_load(folder, monkeypatch):
    monkeypatch.setattr(Budget, "slots", lambda *_: os.truncate(folder / SHARD, 50_000))
    refused(folder, SHARD, "ends early")


@pytest.mark.parametrize("name", [SHARD, tiny.INDEX, "tokenizer.json"])
def test_a_git_lfs_pointer(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(Error, match=f"{re.escape(name)} is a Git LFS pointer"):
        dsv4_mlx.load(folder)


@pytest.mark.parametrize(
    "entry",
    [
        7,
        {"dtype": "F32"},
        {"dtype": [], "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [-4, 0]},
        {"dtype": "F32", "shape": ["1"], "data_offsets": [0, 4]},
        {"dtype": "F8_E5M2", "shape": [4], "data_offsets": [0, 4]},
    ],
)
def test_a_malformed_header(folder, entry):
    header = json.dumps({"odd.weight": entry}).encode()
    (folder / SHARD).write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    refused(folder, SHARD, "odd.weight")


@pytest.mark.parametrize("name", ["config.json", tiny.INDEX, SHARD])
@pytest.mark.parametrize("text", ["<html>Too many requests</html>", "[1, 2, 3, 4]"])
def test_a_file_that_is_something_else(folder, name, text):
    (folder / name).write_text(text)
    refused(folder, name, "damaged")


@pytest.mark.parametrize("name", ["../{}", "inner/../../{}", "..\\{}", "{outside}"])
def test_an_index_cannot_leave_its_folder(folder, name):
    outside = (folder / SHARD).rename(folder.parent / SHARD)
    files = json.loads((folder / tiny.INDEX).read_text())["weight_map"]
    moved = {k: name.format(v, outside=outside) if v == SHARD else v for k, v in files.items()}
    tiny.edit_json(folder / tiny.INDEX, weight_map=moved)
    refused(folder, tiny.INDEX, "outside its folder")


def test_two_checkpoints_in_one_folder(folder):
    (folder / tiny.INDEX).unlink()
    shutil.copy(folder / SHARD, folder / "model.safetensors")
    refused(folder, SHARD, "same parameter")


@pytest.mark.parametrize(
    ("key", "value", "tensor"),
    [
        ("vocab_size", 256, "embed.weight"),
        ("hidden_size", 256, "embed.weight"),
        ("num_hidden_layers", 2, "layers.2."),
        ("num_hidden_layers", 4, "layers.3."),
        ("num_hash_layers", 2, "layers.1.ffn.gate.tid2eid"),
        ("compress_ratios", [0, 128, 128, 0], "layers.1.attn.indexer"),
        ("compress_ratios", [128, 4, 128, 0], "layers.0.attn.compressor"),
        ("n_routed_experts", 3, "layers.0.ffn.gate"),
        ("num_experts_per_tok", 3, "tid2eid"),
        ("moe_intermediate_size", 128, "layers.0.ffn.experts.0.w1.weight"),
        ("num_attention_heads", 4, "layers.0.attn.wq_b"),
        ("o_groups", 1, "layers.0.attn.wo_a"),
        ("index_n_heads", 4, "layers.1.attn.indexer"),
        ("hc_mult", 2, "layers.0.hc_attn_fn"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors(folder, key, value, tensor):
    tiny.edit_json(folder / "config.json", **{key: value})
    refused(folder, key, tensor, lazy=True)


@pytest.mark.parametrize(
    ("drop", "named"),
    [
        ("layers.2.attn.kv_norm.weight", "lacks layers.2.attn.kv_norm"),
        ("layers.2.attn.wkv.scale", "layers.2.attn.wkv.weight"),
        ("layers.2.ffn.experts.3.w2.weight", "lacks layers.2.ffn.experts.3.w2.weight"),
        ("layers.2.ffn.experts.1.w2.scale", "lacks layers.2.ffn.experts.1.w2.scale"),
    ],
)
def test_a_missing_tensor(original, tmp_path, drop, named):
    refused(
        tiny.write(tmp_path, (t for t in tiny.read(original).values() if t.name != drop)), named
    )


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (Tensor("layers.1.ffn.gate.gain", "F32", np.zeros(4, "f4")), "unexpected"),
        (Tensor("layers.0.ffn.experts.4.w1.scale", "U8", np.zeros((256, 4), "u1")), "n_routed"),
        (Tensor("layers.0.ffn.experts.2.w1.scale", "U8", np.zeros((256, 2), "u1")), "alike"),
        (Tensor("layers.0.attn.wkv.scale", "F8_E8M0", np.zeros((3, 3), "u1")), "[3, 3]"),
        (Tensor("layers.0.attn.wkv.scale", "F32", np.full((1, 1), 0.3, "f4")), "powers of two"),
        (Tensor("layers.0.ffn.gate.tid2eid", "F32", np.zeros((320, 2), "f4")), "integers"),
        (Tensor("layers.0.ffn.gate.tid2eid", "I64", np.full((320, 2), 4)), "outside 0 to 3"),
        (Tensor("layers.0.ffn.gate.tid2eid", "I64", np.full((320, 2), -1)), "outside 0 to 3"),
        (Tensor("layers.0.ffn.gate.tid2eid", "I64", np.full((320, 2), 1 << 32)), "outside 0 to 3"),
        (Tensor("norm.weight", "I32", np.zeros(128, "i4")), "real numbers"),
    ],
)
def test_a_wrong_tensor(original, tmp_path, tensor, cause):
    tiny.write(tmp_path, (tiny.read(original) | {tensor.name: tensor}).values())
    refused(tmp_path, tensor.name, cause)
    with pytest.raises(Error, match=re.escape(cause)):
        tiny.logits(dsv4_mlx.load_model(tmp_path, lazy=True))


def test_bad_options(original):
    refused(original, "overflow", dtype=mx.float16)
    refused(original, "int8", "bfloat16", dtype="int8")
    refused(original, "vulkan", backend="vulkan")
    assert dsv4_mlx.load_model(original, dtype="bfloat16", lazy=True).dtype == mx.bfloat16


def test_sources_that_are_not_models(tmp_path):
    refused(tmp_path / "nothing", "nothing does not exist")
    refused("models/flash.gguf", "does not exist")
    refused(tmp_path, "neither a config.json")
    refused("", "names no model")
    refused(3, "names no model")
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    refused(tmp_path, "no model*.safetensors")
    refused(tmp_path / "config.json", "no model*.safetensors")


def test_only_load_needs_a_tokenizer(folder):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(Error, match=r"tokenizer\.json is damaged"):
        dsv4_mlx.load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(Error, match=r"tokenizer\.json is missing.*load_model"):
        dsv4_mlx.load(folder)
    assert len(dsv4_mlx.load_model(folder).layers) == 3


def test_a_model_too_large_is_refused_with_an_override(original, monkeypatch):
    monkeypatch.setenv("DSV4_MEMORY_GB", "0.001")
    refused(original, "MB for its weights", "has 1.0 MB", "set DSV4_MEMORY_GB=1.")
    assert dsv4_mlx.load_model(original, lazy=True).layers
    monkeypatch.setenv("DSV4_MEMORY_GB", "1")
    assert dsv4_mlx.load_model(original).layers
    monkeypatch.setenv("DSV4_MEMORY_GB", "lots")
    refused(original, "DSV4_MEMORY_GB is 'lots'")


def test_a_mac_offers_its_gpu_share(monkeypatch):
    mac = {"max_recommended_working_set_size": 48 << 30, "memory_size": 64 << 30}
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx, "device_info", lambda: mac)
    with pytest.raises(Error, match=r"56\.0 GB.*51\.5 GB.*68\.7 GB.*iogpu\.wired_limit_mb=57344"):
        memory.require_room("A model", 56 * 10**9, 0, "")
