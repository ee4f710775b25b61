"""Traces of many prompts, and traces as files."""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from small_model import small_model, some_tokens, worst

from dsv4_mlx import Error, record
from dsv4_mlx.config.presets import PRESETS
from dsv4_mlx.explore import Trace, logit_lens, record_prompts
from dsv4_mlx.models.registry import read_config

IDS = some_tokens(12)
SAMPLES = Path(__file__).parents[1] / "samples"
SAMPLE = SAMPLES / "trace-v1.safetensors"


@pytest.fixture(scope="module")
def model():
    return small_model()


def test_each_prompt_has_a_trace_of_its_own(model):
    prompts = [IDS, IDS[3:8], [7]]
    traces = record_prompts(model, None, prompts, "*.streams")
    for ids, trace in zip(prompts, traces, strict=True):
        assert trace.tokens.tolist() == [ids] and trace.positions[0, 0] == 0
        assert worst(logit_lens(trace, model)[-1], model(mx.array([ids]))) < 1e-5
    with pytest.raises(Error, match="fewer names, layers or prompts"):
        record_prompts(model, None, prompts, "*.streams", max_bytes=traces[0].nbytes)
    with pytest.raises(Error, match="list of one or more"):
        record_prompts(model, None, "one text", "*.streams")


def test_a_saved_trace_loads_whole(variant, tmp_path):
    cache = variant.make_cache()
    variant(mx.array([IDS[:3]]), cache)
    with record(variant, "*") as trace:
        variant(mx.array([IDS[3:9]]), cache)
        variant(mx.array([IDS[9:10]]), cache)
        variant(mx.array([IDS[:2], IDS[2:4]]))
    trace.save(tmp_path / "my trace")
    Trace.load(str(tmp_path / "my trace")).save(tmp_path / "again")
    loaded = Trace.load(tmp_path / "again")
    assert list(loaded) == list(trace) and loaded.config == trace.config
    for name in trace:
        np.testing.assert_array_equal(loaded[name], trace[name], name, strict=True)
    assert loaded.tokens.tolist() == trace.tokens.tolist()
    assert loaded.positions.tolist() == trace.positions.tolist()
    # The figures show each token after the text that it followed, recorded or not.
    contexts = [loaded._context(*at) for at in ((0, 6), (0, 8), (1, 8))]
    assert contexts == [IDS[:10], IDS[:2], IDS[2:4]]


@pytest.mark.parametrize("name", PRESETS)
def test_the_config_of_every_real_model_can_be_stored(name):
    assert read_config(PRESETS[name].to_dict()) == PRESETS[name]


def test_the_sample_of_version_1_loads(model):
    cache, trace = model.make_cache(), Trace.load(SAMPLE)
    model(mx.array([IDS[:3]]), cache)
    with record(model, *trace) as want:
        model(mx.array([IDS[3:5]]), cache)
    assert len(trace) == 3 and trace._context(0, 1) == IDS[:5] and trace.config == model.config
    for name in trace:
        np.testing.assert_allclose(trace[name], want[name], atol=1e-4)


def altered(tensors=(), **metadata):
    def write(path):
        with safe_open(SAMPLE, "numpy") as sample:
            save_file(load_file(SAMPLE) | dict(tensors), path, sample.metadata() | metadata)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "Check the path"),
        (Path.mkdir, "Check the path"),
        (Path.touch, "not a whole trace"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-9]), "not a whole trace"),
        (lambda path: path.symlink_to(SAMPLES / "directions-v1.safetensors"), "other tensors"),
        (altered(**{"dsv4_mlx.trace": "2"}), "version '2'.*Upgrade"),
        (altered(names='["layers.0.streams"]'), "lacks 'layers.0.streams'"),
        (altered(config="[]"), "not a whole trace"),
        (altered({"embed": np.zeros((1, 3, 128), np.float32)}), "shape of embed"),
    ],
)
def test_wrong_files_are_refused(tmp_path, write, message):
    write(tmp_path / "trace")
    with pytest.raises(Error, match=message):
        Trace.load(tmp_path / "trace")


def test_a_trace_that_cannot_be_saved_says_why(model, tmp_path):
    with pytest.raises(Error, match="Cannot write"):
        Trace.load(SAMPLE).save(tmp_path / "absent" / "trace")
    with record(model, "embed") as empty, pytest.raises(Error, match="empty"):
        empty.save(tmp_path / "trace")
    assert not list(tmp_path.iterdir())
