"""`dsv4 convert` and `dsv4 eval`."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from checkpoints import gguf_files, tiny

import dsv4_mlx
from dsv4_mlx.checkpoint import build
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.sources import DEMO
from dsv4_mlx.checkpoint.tensors import from_disk
from dsv4_mlx.cli import main
from dsv4_mlx.convert import convert, importance, quantize
from dsv4_mlx.convert.output import claim
from dsv4_mlx.formats.matrix import Affine, Dense, Matrix
from dsv4_mlx.layers.experts import MoE
from dsv4_mlx.layers.linear import matrix_of

TEXT = "The café was shut.\nSo they went home,\nthe long way.\n"
SAMPLE = Path(__file__).parents[1] / "samples" / "converted-v1"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("source") / "modèle [v4]")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "texte à lire.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def two_bit(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("two_bit")
    assert main(["convert", f"--model={source}", f"--mlx-path={out}", "--q-bits=2"]) == 0
    return out


@pytest.fixture
def dsv4(capsys):
    """Runs a command that must succeed and gives its stdout, or must be refused with `refusal`."""

    def run(*words, refusal=None):
        status, (out, err) = main([str(word) for word in words]), capsys.readouterr()
        assert status == (2 if refusal else 0), err
        assert (refusal or "") in err
        return out

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_lossless_changes_no_value_and_loads_in_mlx_lm(source, tmp_path, dsv4, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 1 << 20)
    before, out = contents(source), tmp_path / "new" / "out"
    assert str(out) in dsv4("convert", "--model", source, "--mlx-path", out)
    assert contents(source) == before and len(list(out.glob("*.safetensors"))) > 2
    model = dsv4_mlx.load_model(source)
    assert tiny.same_parameters(dsv4_mlx.load(out)[0], model)
    assert tiny.same_parameters(mlx_lm.load(str(out))[0], model)


def test_only_the_trunks_routed_experts_shrink(source, two_bit):
    before, after = (dict(dsv4_mlx.load_model(p).named_modules()) for p in (source, two_bit))
    routed = {f"layers.{n}.ffn.experts.w{w}" for n in range(3) for w in (1, 2, 3)}
    for path, module in before.items():
        if path in routed:
            old, new = matrix_of(module).dequantize(), matrix_of(after[path])
            assert new.format == Affine(2, 64, mx.bfloat16)
            assert mx.linalg.norm(new.dequantize() - old) < 0.4 * mx.linalg.norm(old)
        elif not any(path in other for other in routed):
            assert tiny.same_parameters(module, after[path]), path


def test_fp4_experts_are_kept_at_four_bits(source, tmp_path, capsys):
    assert main(["convert", f"--model={source}", f"--mlx-path={tmp_path}", "--q-bits=4"]) == 0
    assert "no value changed" in capsys.readouterr().err
    assert tiny.same_parameters(dsv4_mlx.load_model(tmp_path), dsv4_mlx.load_model(source))


def test_dspark_is_kept_byte_for_byte(tmp_path, dsv4):
    source, out = tiny.make(tmp_path / "in", **tiny.DSPARK), tmp_path / "out"
    dsv4("convert", "--model", source, "--mlx-path", out)
    kept = tiny.read(out)
    drafter = [tensor for tensor in tiny.read(source).values() if tensor.name.startswith("mtp.")]
    assert len(drafter) > 100
    for name, kind, data in drafter:
        assert kept[name].dtype == kind and np.array_equal(kept[name].data, data)
    assert "DSpark" in dsv4("info", out)


@pytest.mark.parametrize(("bits", "group"), [(2, 64), (3, 32), (4, 128)])
def test_the_fit_beats_plain_rounding_and_follows_importance(bits, group, monkeypatch):
    monkeypatch.setattr(quantize, "_SLAB", 2 * 16 * 256)
    rng, format = np.random.default_rng(0), Affine(bits, group, mx.bfloat16)
    values = mx.array(rng.standard_normal((3, 16, 256), np.float32))
    values[0, 0], values[0, 1] = 0.0, 0.5
    # Inputs of very different sizes, which also share a direction.
    x = rng.standard_normal((3, 2000, 256)) + rng.standard_normal((3, 2000, 1))
    x *= np.exp(rng.standard_normal((3, 1, 256)))
    runs = x.reshape(3, 2000, -1, quantize.RUN)
    moments = np.einsum("etri,etrj->erij", runs, runs, optimize=True) / 2000
    stack = Matrix(Dense(mx.float32), (values,))
    plain = Matrix(format, tuple(mx.quantize(values.astype(mx.bfloat16), **format.quantization)))
    even, sizes_only, full = (
        quantize.requantize(stack, format, known)
        for known in (None, moments * np.eye(quantize.RUN), moments)
    )

    def error(matrix, inputs):
        return np.square(np.array(matrix.dequantize() - values) @ inputs.swapaxes(-1, -2)).sum(
            axis=(1, 2)
        )

    assert (error(even, np.eye(256)) < error(plain, np.eye(256))).all()
    assert error(sizes_only, x).sum() < 0.9 * error(even, x).sum()
    assert error(full, x).sum() < 0.9 * error(sizes_only, x).sum()
    assert mx.array_equal(full.dequantize()[0, :2], values[0, :2])
    assert mx.isfinite(quantize.requantize(stack, format, 0 * moments).dequantize()).all()


def test_importance_is_the_mean_product_of_each_experts_inputs(source, monkeypatch):
    windows, seen, outputs = [tiny.TOKENS[0], [5, 6, 7]], [], MoE.outputs
    whole = dsv4_mlx.load_model(source, dtype="float32", backend="reference")

    def spy(ffn, x, chosen, *rest):
        if ffn is whole.layers[2].ffn:
            seen.append((np.array(x.flatten(0, -2)), np.array(chosen.flatten(0, -2))))
        return outputs(ffn, x, chosen, *rest)

    monkeypatch.setattr(MoE, "outputs", spy)
    for window in windows:
        whole(mx.array([window]), whole.make_cache())
    x, chosen = map(np.concatenate, zip(*seen, strict=True))
    model, entries = build.skeleton(open_checkpoint(Folder(source)))
    found, runs = {}, x.reshape(len(x), -1, quantize.RUN)
    importance.measure(model, entries, from_disk(source), windows, found.__setitem__)
    products = runs[..., None] * runs[..., None, :]
    for expert, got in enumerate(found[importance.key_of("layers.2.ffn.experts.w3")]):
        own = products[(chosen == expert).any(axis=1)]
        want = (own.sum(axis=0) + 32 * products.mean(axis=0)) / (len(own) + 32)
        np.testing.assert_allclose(got, want, atol=1e-3)
    stacks = [e for e in entries if e.slot.routed and e.slot.path.startswith("layers.")]
    assert sum(array.nbytes for array in found.values()) == importance.nbytes_of(stacks)


def test_calibration_brings_the_demo_model_closer_on_its_text(tmp_path, dsv4):
    limit, text, found = "--max-tokens=400", DEMO / "README.md", []
    for name, flags in {"plain": [], "calibrated": [limit, "--calibrate", text]}.items():
        dsv4("convert", "--mlx-path", tmp_path / name, "--q-bits=2", *flags)
        command = ["eval", "--model", tmp_path / name, "--reference", DEMO, "--json", limit]
        found.append(json.loads(dsv4(*command, "--text", text))["kl_divergence"])
    assert 0 < found[1] < found[0]


def test_a_stopped_conversion_resumes(source, text, two_bit, tmp_path, dsv4, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 1 << 19)
    command = ["convert", f"--model={source}", "--q-bits=2", f"--calibrate={text}", "--mlx-path"]
    whole, out, fits = tmp_path / "whole", tmp_path / "out", []
    dsv4(*command, whole)
    name = "layers.0.ffn.experts.w1.scales"
    assert not np.array_equal(tiny.read(whole)[name].data, tiny.read(two_bit)[name].data)

    def interrupted(*args):
        fits.append(None)
        if len(fits) == 8:
            raise KeyboardInterrupt
        return quantize.requantize(*args)

    monkeypatch.setattr(convert, "requantize", interrupted)
    assert main([*command, str(out)]) == 130
    done = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert len(done) > 1
    dsv4("info", out, refusal="unfinished conversion")
    dsv4(*command, out, "--q-bits=3", refusal="another expert_bits")
    dsv4(*command, out, f"--model={tiny.make(tmp_path / 'b', seed=1)}", refusal="another source")

    monkeypatch.delattr(importance, "measure")
    dsv4(*command, out)
    assert contents(out) == contents(whole)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in done.items())


def test_nothing_that_exists_is_harmed(source, two_bit, text, tmp_path, dsv4):
    before = contents(source), contents(two_bit)
    (tmp_path / "link").symlink_to(source)
    for out in (source, two_bit, text, tmp_path / "link"):
        dsv4("convert", "--model", source, "--mlx-path", out, refusal="already exists")
    dsv4("convert", "--model", source, "--mlx-path", tmp_path / "link" / "x", refusal="inside")
    assert (contents(source), contents(two_bit)) == before
    with claim(tmp_path / "busy", {}):
        dsv4("convert", "--model", source, "--mlx-path", tmp_path / "busy", refusal="Another")


def test_other_refusals(source, text, tmp_path, dsv4, monkeypatch):
    command = ["convert", "--model", source, "--mlx-path", tmp_path / "out"]
    dsv4(*command, "--calibrate", text, refusal="Add --q-bits")
    dsv4(*command, "--q-bits=2", "--calibrate", tmp_path / "absent.txt", refusal="absent.txt")
    file = gguf_files.write(tmp_path / "m.gguf", *gguf_files.small())
    dsv4(*command, "--model", file, refusal="is a GGUF")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    dsv4(*command, refusal="Make room")
    dsv4("eval", "--model", source, "--text", text, "--reference", source, refusal="TMPDIR")


def test_format_version_1_still_loads_and_later_ones_are_refused(tmp_path, dsv4):
    model = dsv4_mlx.load_model(SAMPLE, dtype="float32", round_trips=False)
    want = json.loads((SAMPLE / "last_logits.json").read_text())
    np.testing.assert_allclose(tiny.logits(model)[0, -1], want, atol=1e-3)
    later = shutil.copytree(SAMPLE, tmp_path / "later")
    tiny.edit_json(later / "config.json", dsv4_mlx={"format_version": 2})
    dsv4("info", later, refusal="Upgrade")


def test_eval_gives_perplexity_kl_and_agreement(source, two_bit, text, dsv4, monkeypatch):
    command = ["eval", "--model", two_bit, "--text", text, "--context=32", "--dtype=float32"]
    got = json.loads(dsv4(*command, "--reference", source, "--json"))

    def log_probabilities(folder):
        model, tokenizer = dsv4_mlx.load(folder, dtype="float32")
        ids = tokenizer.encode(TEXT)
        windows = [mx.array([[0, *part[:-1]]]) for part in (ids[:31], ids[31:])]
        logits = np.concatenate([model(w, model.make_cache())[0] for w in windows]).astype("f8")
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True)), ids

    (p, ids), (q, _) = log_probabilities(source), log_probabilities(two_bit)
    want = {
        "tokens": len(ids),
        "perplexity": np.exp(-q[range(len(ids)), ids].mean()),
        "reference_perplexity": np.exp(-p[range(len(ids)), ids].mean()),
        "kl_divergence": (np.exp(p) * (p - q)).sum(axis=-1).mean(),
        "top1_agreement": (p.argmax(axis=-1) == q.argmax(axis=-1)).mean(),
    }
    assert {key: got[key] for key in want} == pytest.approx(want, rel=1e-3)

    # A checkpoint that does not fit runs a layer at a time.
    monkeypatch.setenv("DSV4_MEMORY_GB", "0.001")
    monkeypatch.delattr(build, "fill")
    assert json.loads(dsv4(*command, "--reference", source, "--json")) == pytest.approx(got, 1e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_on_windows_scores_the_same(source, text, tmp_path, dsv4, encoding):
    (tmp_path / "t.txt").write_text(TEXT, encoding=encoding, newline="\r\n")
    command = ["eval", "--model", source, "--max-tokens=24", "--text"]
    assert "Perplexity" in (plain := dsv4(*command, text))
    assert dsv4(*command, tmp_path / "t.txt") == plain


def test_eval_refusals(source, text, tmp_path, dsv4):
    for data, cause in {b" \n": "is empty", b"caf\xe9 ": "not UTF-8", b"ab\0c": "zero"}.items():
        (tmp_path / "t.txt").write_bytes(data)
        dsv4("eval", "--model", source, "--text", tmp_path / "t.txt", refusal=cause)
    dsv4("eval", "--model", source, "--text", text, "--reference", SAMPLE, refusal="vocabularies")
    narrow = tiny.make(tmp_path / "narrow", vocab_size=32)
    dsv4("eval", "--model", narrow, "--text", text, refusal="vocab_size = 32")
