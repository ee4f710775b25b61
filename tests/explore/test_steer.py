"""`steer`, its directions, their files and its flags."""

import argparse
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from safetensors.numpy import save_file
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import Error, record, steer
from dsv4_mlx.backend import Backend
from dsv4_mlx.cache import fork
from dsv4_mlx.cli import main
from dsv4_mlx.cli.steering import add_steering_options, apply_steering, steering_of
from dsv4_mlx.explore import find_directions, load_directions, save_directions

TOKENS = mx.array([some_tokens(12)])
SAMPLE = Path(__file__).parents[1] / "samples" / "directions-v1.safetensors"


def units(layers=3, hidden=128, seed=0):
    vectors = np.random.RandomState(seed).standard_normal((layers, hidden))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("<f4")


UNITS = units()


@pytest.fixture(scope="module")
def model():
    return small_model()


def outputs(model, at, tokens=TOKENS):
    """`[layers, tokens, hidden]`."""
    with record(model, f"layers.*.{at}.output") as trace:
        model(tokens)
    return np.concatenate(list(trace.values()))


def along(model, at, directions=UNITS, tokens=TOKENS):
    return np.einsum("ltd,ld->lt", outputs(model, at, tokens), directions)


def test_scale_zero_changes_nothing(model):
    want = model(TOKENS)
    for directions, scale in ((UNITS, 0), (0 * UNITS, 1)):
        with steer(model, directions, scale, at="both"):
            assert mx.array_equal(model(TOKENS), want) and not model.hooks.salt


@pytest.mark.parametrize("at", ["ffn", "attn", "both"])
def test_scale_one_removes_the_component(model, at):
    with steer(model, 7 * UNITS, at=at):
        for sublayer in ("ffn", "attn"):
            left = abs(along(model, sublayer)).max(axis=1)
            assert (left < 1e-5).all() if at in (sublayer, "both") else (left > 0.05).all()


@pytest.mark.parametrize("scale", [-1, 0.5, 2])
def test_other_scales_and_only_the_layers_named(model, scale):
    before, logits = outputs(model, "ffn"), model(TOKENS)
    with steer(model, {1: mx.array(UNITS[1])}, scale):
        after = outputs(model, "ffn")
        assert not mx.allclose(model(TOKENS), logits, atol=1e-3)
    np.testing.assert_array_equal(after[0], before[0])
    want = before[1] - scale * np.outer(before[1] @ UNITS[1], UNITS[1])
    np.testing.assert_allclose(after[1], want, atol=1e-5)


def test_adding_a_vector_at_chosen_positions(model):
    before = outputs(model, "ffn")[0]
    with steer(model, {0: 3 * UNITS[0]}, 2, add=True, positions=[4, 9]):
        added = outputs(model, "ffn")[0] - before
    np.testing.assert_allclose(added[[4, 9]], [6 * UNITS[0]] * 2, atol=1e-5)
    assert not np.delete(added, [4, 9], axis=0).any()


def test_positions_hold_through_an_early_exit():
    model, prompt = small_model_41(), some_tokens(100)
    with steer(model, UNITS[0], 20, add=True, positions=[90, 100]):
        reply, logprobs = zip(*generate_step(mx.array(prompt), model, max_tokens=3), strict=True)
        logits = model(mx.array([prompt + list(reply[:-1])]))[0, -3:]
    assert worst(mx.stack(logprobs), logits - mx.logsumexp(logits, -1, keepdims=True)) < 1e-5


def test_every_setting_is_in_the_salt(model):
    salts = set()
    for options in ({}, {"add": True}, {"positions": 3}, {"positions": range(4)}):
        with steer(model, UNITS, **options):
            salts.add(model.hooks.salt)
    assert len(salts) == 4


def test_on_the_kernels(golden, prefill_kernels):
    model = dsv4_mlx.load_model(
        golden("flash").folder, dtype=mx.float32, round_trips=False, backend="reference"
    )
    directions = units(len(model.layers), model.config.hidden_size)
    with steer(model, directions, at="both"):
        want = model(TOKENS[:, :9])
    model.backend = prefill_kernels
    with steer(model, directions, at="both"):
        assert mx.allclose(model(TOKENS[:, :9]), want, atol=1e-3)
        assert abs(along(model, "ffn", directions, TOKENS[:, :9])).max() < 1e-4


def test_compiled_steps_follow_the_steering(monkeypatch):
    model, results = small_model(num_hidden_layers=1, compress_ratios=[0]), []
    cache = model.make_cache()
    model(TOKENS, cache)
    for compiles in (False, True):
        monkeypatch.setattr(Backend, "compiles", compiles)
        for scale in (0, 1, 2, 0):
            with steer(model, UNITS[0], scale):
                results.append(np.array(model(TOKENS[:, :1], fork(cache))))
    np.testing.assert_allclose(results[4:], results[:4], atol=1e-5)
    assert not np.allclose(results[1], results[2], atol=1e-3)


def test_one_compiled_step_serves_steered_and_unsteered_positions(monkeypatch):
    model = small_model(num_hidden_layers=1, compress_ratios=[0])
    cache = model.make_cache()
    with steer(model, UNITS[0], 20, add=True, positions=5):
        want = model(TOKENS[:, :7])[:, 4:]
        model(TOKENS[:, :4], cache)
        monkeypatch.setattr(Backend, "compiles", True)
        steps = [model(TOKENS[:, n : n + 1], cache) for n in (4, 5, 6)]
    assert worst(mx.concatenate(steps, axis=1), want) < 1e-5


def test_nothing_stays_attached(model):
    backend, want = model.backend, model(TOKENS)
    with pytest.raises(Error, match="token ids"), steer(model, UNITS), record(model, "*"):
        model(TOKENS[0])
    assert model.backend is backend and mx.array_equal(model(TOKENS), want)


def test_steered_and_unsteered_prefixes_never_share_a_cache(model, tmp_path):
    prompt = some_tokens(300)

    def cached(session):
        session.generate(prompt, max_tokens=0)
        return session.stats.cached_tokens

    held = dsv4_mlx.Session(model, None)
    settings = [(UNITS, 0), (UNITS, 1), (UNITS, 2), (units(seed=1), 1)]
    for want in (0, 299):
        for directions, scale in settings:
            with steer(model, directions, scale):
                assert cached(dsv4_mlx.Session(model, None, tmp_path)) == want
                assert want or cached(held) == 0
    assert cached(dsv4_mlx.Session(model, None, tmp_path)) == 299
    with steer(model, UNITS, at="attn"):
        assert cached(dsv4_mlx.Session(model, None, tmp_path)) == 0


@pytest.mark.parametrize("at", ["ffn", "attn"])
def test_directions_run_from_one_mean_to_the_other(model, at):
    target, contrast = [some_tokens(5, 1), [3]], [some_tokens(9, 2)]

    def mean(prompts):
        return np.mean([outputs(model, at, mx.array([ids]))[:, -1] for ids in prompts], axis=0)

    want = mean(target) - mean(contrast)
    want /= np.linalg.norm(want, axis=1, keepdims=True)
    got = find_directions(model, None, target, contrast, at=at)
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: steer(m, UNITS[:2]), r"shape \[2, 128\].*needs \[3, 128\] or \[128\]"),
        (lambda m: steer(m, {3: UNITS[0]}), "from 0 to 2"),
        (lambda m: steer(m, UNITS * np.nan), "NaN"),
        (lambda m: steer(m, [["a"]]), "must be numbers"),
        (lambda m: steer(m, UNITS, float("inf")), "finite"),
        (lambda m: steer(m, UNITS, at="mlp"), "Choose 'ffn'"),
        (lambda m: steer(m, UNITS, positions=[-1]), "counted from 0"),
        (lambda m: find_directions(m, None, "text", [[1]]), "list of one or more"),
        (lambda m: find_directions(m, None, [[1, 2]], [[1, 2]]), "sets that differ"),
        (lambda m: load_directions(m, None), "not a path"),
    ],
)
def test_mistakes_are_refused_with_a_next_step(model, call, message):
    with pytest.raises(Error, match=message):
        call(model)


def test_the_sample_of_version_1_loads(model):
    np.testing.assert_array_equal(load_directions(model, SAMPLE), UNITS * [[1], [0], [1]])


def test_our_files_and_those_of_ds4_steer_alike(model, tmp_path):
    ours, theirs = tmp_path / "my directions", tmp_path / "from ds4.f32"
    save_directions(model, ours, 3 * UNITS)
    np.array(load_directions(model, ours)).tofile(theirs)
    assert theirs.stat().st_size == 3 * 128 * 4 and len(list(tmp_path.iterdir())) == 2
    digests = set()
    for directions in (ours, str(theirs), 3 * UNITS):
        with steer(model, directions):
            digests.add(model.hooks.salt)
            assert abs(along(model, "ffn")).max() < 1e-5
    assert len(digests) == 1


def stored(vectors, version="1"):
    metadata = version and {"dsv4_mlx.directions": version}
    return lambda path: save_file({"directions": vectors}, path, metadata)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("absent", lambda path: None, "Check the path"),
        ("folder", Path.mkdir, "Check the path"),
        ("empty", Path.touch, "it has 0 bytes"),
        ("other.f32", units(4).tofile, "2,048 bytes.*1,536.*made for this model"),
        ("long.f32", (2 * UNITS).tofile, "layer 0 has length 2"),
        ("ds4.json", lambda path: path.write_text("{}"), r"\.f32 file beside it"),
        ("numpy.npy", lambda path: np.save(path, UNITS), r"numpy\.load"),
        ("cut", lambda path: path.write_bytes(SAMPLE.read_bytes()[:-9]), "not a whole"),
        ("newer", stored(UNITS, "2"), "version '2'.*Upgrade"),
        ("weights", stored(UNITS, None), "no steering directions"),
        ("wider", stored(units(3, 256)), r"\[3, 256\].*\[3, 128\]"),
    ],
)
def test_wrong_files_are_refused(model, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(Error, match=message):
        steer(model, tmp_path / name)


def test_a_failed_save_loses_nothing(model, tmp_path):
    kept = Path(shutil.copy(SAMPLE, tmp_path / "kept.f32"))
    (tmp_path / "folder").mkdir()
    for path, message in {kept: "tofile", tmp_path / "folder": "Cannot write"}.items():
        with pytest.raises(Error, match=message):
            save_directions(model, path, UNITS)
    assert kept.read_bytes() == SAMPLE.read_bytes() and len(list(tmp_path.iterdir())) == 2


def flags(*words):
    parser = argparse.ArgumentParser()
    add_steering_options(parser)
    return steering_of(parser.parse_args(map(str, words)))


def test_each_scale_belongs_to_the_file_before_it():
    assert flags() == []
    assert flags(
        *("--steer-ffn", -1, "--steer", SAMPLE),
        *("--dir-steering-file", SAMPLE, "--dir-steering-attn", 2),
    ) == [(str(SAMPLE), {"ffn": -1, "attn": 0}), (str(SAMPLE), {"ffn": 1, "attn": 2})]


def test_flags_steer_as_the_block_does():
    model = small_model()
    with steer(model, SAMPLE, 2, at="attn"):
        want, digest = model(TOKENS), model.hooks.salt
    apply_steering(model, flags("--steer", SAMPLE, "--steer-ffn", 0, "--steer-attn", 2))
    assert mx.array_equal(model(TOKENS), want) and model.hooks.salt == digest


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steer", "absent.f32"], "no steering file absent.f32"),
        (["--steer-attn", "1"], "Add --steer FILE"),
        (["--steer", SAMPLE, "--steer-ffn", "nan"], "finite"),
        (["--steer", SAMPLE], "made for this model"),
    ],
)
def test_the_command_refuses_in_one_message(capsys, words, message):
    assert main(["generate", *map(str, words)]) == 2
    assert message in capsys.readouterr().err
