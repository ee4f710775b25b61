"""Whether a model streams on a machine, how much it keeps, and what `dsv4 info` says of that."""

import json
import re
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
import streamed
from checkpoints import hollow
from streamed import EXPERT_BYTES, LAYER_BYTES, load_model, tokens

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.checkpoint import memory
from dsv4_mlx.checkpoint.catalogue import CATALOGUE
from dsv4_mlx.cli import main
from dsv4_mlx.streaming import speed
from dsv4_mlx.streaming.budget import Needs, advice


@pytest.fixture
def info(capsys):
    def run(*arguments):
        assert main(["info", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return run


@pytest.fixture
def machine(folder, info, monkeypatch):
    """machine(n): one that is n bytes short of holding the whole model."""
    facts = info(folder, "--json", "--context=4096", "--dtype=float32")
    assert (facts["runs"], facts["expert_cache_bytes"], facts["estimate"]) == (
        "resident",
        None,
        None,
    )
    return lambda n: monkeypatch.setenv("DSV4_MEMORY_GB", str((facts["total_bytes"] - n) / 1e9))


def as_a_mac(monkeypatch, gibibytes):
    share = gibibytes * (2 / 3 if gibibytes <= 32 else 3 / 4)
    mac = {"max_recommended_working_set_size": int(share * 2**30), "memory_size": gibibytes << 30}
    with monkeypatch.context() as patch:
        patch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
        patch.setattr(mx, "device_info", lambda: mac)
        room = memory.capacity()
    return room


@pytest.fixture
def q2(shared_dir, tmp_path):
    yield hollow.write_gguf(shared_dir / "formats", "gguf-ds4-flash-q2", tmp_path / "q2.gguf")
    shutil.rmtree(tmp_path)


def test_a_model_streams_only_if_it_does_not_fit_and_says_so(folder, machine, info, capsys):
    machine(-1)
    assert load_model(folder, round_trips=True).streaming is None and not capsys.readouterr().err
    machine(1)
    model = load_model(folder, round_trips=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.fullmatch(
        r"Streaming experts from disk, keeping 1\.1 MB of 1\.3 MB in memory\.", line
    )
    facts = info(folder, "--json", "--dtype=float32")
    assert (facts["runs"], facts["expert_cache_bytes"]) == ("streamed", model.streaming.nbytes)
    assert LAYER_BYTES <= model.streaming.nbytes < facts["expert_bytes"] == 3 * LAYER_BYTES
    assert facts["estimate"]["disk_bytes_per_second"] > 0


def test_mlx_lm_s_commands_stream_a_folder_that_does_not_fit(folder, machine, capsys):
    machine(LAYER_BYTES)
    arguments = [f"--model={folder}", "--prompt=hi", "--max-tokens=1", "--ignore-chat-template"]
    assert main(["mlx-lm", "generate", *arguments]) == 0
    out, err = capsys.readouterr()
    assert "Streaming experts" in err and "Generation: 1 tokens" in out


def test_a_lazy_model_streams_from_its_first_call(folder, resident):
    model = streamed.load(folder, 4, lazy=True)
    assert model.streaming is None
    assert mx.allclose(model(tokens(2)), resident(tokens(2)), atol=1e-3)
    assert model.streaming.nbytes == 4 * EXPERT_BYTES


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (0, r"cannot hold the experts that one token.*at least 5\.3e-05 GB"),
        *((bad, "Pass a number of gigabytes") for bad in (-1, "8", True, float("nan"))),
    ],
)
def test_a_bad_size(folder, size, cause):
    with pytest.raises(Error, match=cause):
        dsv4_mlx.load_model(folder, expert_cache_gb=size)


def test_a_size_that_the_machine_lacks(folder, machine):
    machine(1)
    with pytest.raises(Error, match="Ask for a smaller expert cache"):
        load_model(folder, expert_cache_gb=1, round_trips=True)


@pytest.mark.parametrize("gibibytes", [8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512])
def test_advice_for_a_model_that_is_too_large_works(monkeypatch, gibibytes):
    room = as_a_mac(monkeypatch, gibibytes)
    assert room.nbytes < room.raised <= (gibibytes << 30) * 15 / 16 or not room.raised
    for needs in map(Needs.of_listed, CATALOGUE.values()):
        if needs.runs(room.nbytes):
            continue
        text = advice(needs, room)
        if command := re.search(r"wired_limit_mb=(\d+)", text):
            assert needs.runs(int(command[1]) << 20)
        elif (name := text.split()[0]) in CATALOGUE:
            assert Needs.of_listed(CATALOGUE[name]).runs(room.nbytes)
        else:
            assert "Only the demo" in text and gibibytes <= 16


def test_info_on_flash_q2_for_three_macs(q2, info, monkeypatch):
    monkeypatch.setattr(speed, "disk_speed", lambda *_: 6e9)
    monkeypatch.setattr(speed, "memory_speed", lambda: 546e9)
    rooms = {size: as_a_mac(monkeypatch, size) for size in (16, 64, 96)}

    def on(size):
        monkeypatch.setattr(memory, "capacity", lambda: rooms[size])
        return info(q2, "--dtype=bfloat16")

    assert re.search(r"Runs +not at all: it needs 14\.2 GB.*\n +flash-4bit runs here", on(16))
    text = on(64)
    assert "streamed from disk, keeping 36.7 GB of 77.9 GB" in text
    assert re.search(r"Estimate +about 12 tokens a second, .* 6\.0 GB/s and 88% hits", text)
    page = (Path(__file__).parents[2] / "docs" / "which-model.md").read_text("utf-8")
    assert "| 64 GB | M4 Max | Streams, 37 GB: 12 |" in page
    assert re.search(r"wired_limit_mb=57344`.*\n.*keeping 45\.3 GB", text)
    assert re.search(r"wired_limit_mb=90112`.*\n.*run resident", on(96))


def test_a_disk_is_timed_before_a_download_and_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "_TRIAL_PIECES", 8)
    assert speed.empty_disk_speed(tmp_path / "not" / "yet") > 0
    assert not list(tmp_path.iterdir())
