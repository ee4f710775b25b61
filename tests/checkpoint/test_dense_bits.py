"""`dense_bits`, on each kind of source."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
from checkpoints import gguf_files, hollow, tiny
from mlx.utils import tree_flatten
from short_configs import SHORT_FLASH, SHORT_V41
from small_model import worst

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.backend import tuning
from dsv4_mlx.bench.launch_log import LaunchLog
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.cli import main
from dsv4_mlx.engine.fingerprint import Fingerprint
from dsv4_mlx.layers.linear import matrix_of

ROUNDED = r"layers\.\d\.(attn\.w[qko]\w*|ffn\.shared_experts\.w\d)"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("rounded")
    metadata, tensors = gguf_files.small()
    return {
        "folder": tiny.make(root / "release"),
        "gguf": gguf_files.write(root / "m.gguf", metadata, tensors, seed=1),
    }


def matrices(model):
    return {path: m for path, module in model.named_modules() if (m := matrix_of(module))}


@pytest.mark.parametrize(("kind", "bits"), [("folder", 4), ("gguf", 6)])
def test_only_attention_and_shared_experts_change_and_by_a_step_at_most(sources, kind, bits):
    source = sources[kind]
    stored = matrices(dsv4_mlx.load_model(source))
    model = dsv4_mlx.load_model(source, dense_bits=bits)
    changed = 0
    for path, matrix in matrices(model).items():
        got, want = matrix.dequantize(), stored[path].dequantize()
        if re.fullmatch(ROUNDED, path):
            changed += 1
            assert matrix.format.label == f"affine{bits}/64"
            step = 2 * mx.abs(want).max() / (2**bits - 1)
            assert 0 < mx.abs(got - want).max() <= step
        else:
            assert matrix.format == stored[path].format and mx.array_equal(got, want), path
    assert changed == 8 * len(model.layers)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_lazy_model_is_rounded_alike(sources, kind):
    eager, lazy = (dsv4_mlx.load_model(sources[kind], dense_bits=4, lazy=z) for z in (False, True))
    assert np.array_equal(tiny.logits(lazy), tiny.logits(eager))


def test_the_kernels_decode_what_was_rounded(sources, kernels):
    model = dsv4_mlx.load_model(sources["folder"], dense_bits=5, dtype="float32")
    x, layer = mx.random.normal((1, 1, 128), key=mx.random.key(0)), model.layers[0].attn
    heads = mx.tile(x, 2)
    assert worst(layer.output(heads, kernels), layer.output(heads, model.backend)) < 1e-5


@pytest.mark.parametrize("config", [SHORT_FLASH, SHORT_V41], ids=["flash", "v41"])
def test_a_step_launches_the_same_fused_kernels(config):
    def launches(bits):
        options = {"share_experts": True, "dtype": "bfloat16", "lazy": True, "dense_bits": bits}
        model, log = random_model(config, **options), LaunchLog("metal", tuning.METAL)
        log.read(model, 1, 1, 32769)
        return matrix_of(model.layers[0].attn.wo_a).format.label, len(log.launches)

    assert launches(4) == ("affine4/64", launches(None)[1])


def test_each_setting_has_its_own_fingerprint(sources):
    def digest(bits):
        fingerprint = Fingerprint(dsv4_mlx.load_model(sources["folder"], dense_bits=bits))
        fingerprint.changed()
        return fingerprint.digest()

    plain, four, five, again = map(digest, (None, 4, 5, 4))
    assert len({plain, four, five}) == 3 and again == four


def test_matrices_that_are_already_small_are_kept(sources, tmp_path):
    model = dsv4_mlx.load_model(sources["folder"], dense_bits=4)
    tensors = (tiny.tensor_of(*pair) for pair in tree_flatten(model.parameters()))
    with pytest.warns(RuntimeWarning, match="dense_bits=4 changes nothing"):
        again = dsv4_mlx.load_model(tiny.write(tmp_path, tensors), dense_bits=4)
    assert tiny.same_parameters(again, model)


@pytest.mark.parametrize("bits", [0, 3, 8, 4.0, "4", True])
def test_other_values_are_refused_before_the_model_is_looked_for(bits, tmp_path):
    with pytest.raises(Error, match="Give 4, 5 or 6"):
        dsv4_mlx.load(tmp_path / "nothing", dense_bits=bits)


def test_a_full_fine_tune_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), {"norm.weight": mx.ones(4)})
    with pytest.raises(Error, match="Leave dense_bits out"):
        dsv4_mlx.load(dense_bits=4, adapter_path=tmp_path)


def test_eval_rounds_the_model_and_not_its_reference(sources, tmp_path, capsys):
    (tmp_path / "text").write_text("It was a fine morning, and the letter came.")
    found = []
    for bits in (4, 6):
        words = [f"--{flag}={sources['folder']}" for flag in ("model", "reference")]
        assert (
            main(["eval", *words, f"--text={tmp_path}/text", f"--dense-bits={bits}", "--json"]) == 0
        )
        found.append(json.loads(capsys.readouterr().out))
    assert found[0]["kl_divergence"] > found[1]["kl_divergence"] > 0
    assert found[0]["reference_perplexity"] == found[1]["reference_perplexity"]


def test_the_bytes_that_a_token_of_flash_s_q2_reads(shared_dir, tmp_path, capsys):
    path = hollow.write_gguf(shared_dir / "formats", "gguf-ds4-flash-q2", tmp_path / "q2")
    found = []
    for flags in ([], ["--dense-bits=4"]):
        assert main(["info", str(path), "--dtype=bfloat16", "--json", *flags]) == 0
        found.append(json.loads(capsys.readouterr().out))
    path.unlink()
    # Each layer's wq_a, wkv, wq_b, wo_a, wo_b and shared expert go from 8.5 bits to 4.5.
    saved = 43 * (4096 * (1024 + 512) + 3 * 1024 * 32768 + 3 * 4096 * 2048) // 2
    assert found[0]["weight_bytes_per_token"] == pytest.approx(9.56e9, rel=0.002)
    for key in ("weight_bytes", "weight_bytes_per_token"):
        assert found[0][key] - found[1][key] == saved
