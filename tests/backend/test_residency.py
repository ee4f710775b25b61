"""Wired memory, and the launches that keep it mapped while a process is idle."""

import signal
import time
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from small_model import small_model

import dsv4_mlx
from dsv4_mlx.backend import Backend, Target, residency, tuning
from dsv4_mlx.cli import main

TOKENS = mx.array([[1, 2, 3]])


@pytest.fixture
def limits(monkeypatch):
    """The wired limits that are set on a machine that recommends 123 bytes."""
    limits = []
    monkeypatch.setattr(residency, "_recommended_size", lambda: 123)
    monkeypatch.setattr(residency.mx, "set_wired_limit", limits.append)
    return limits


@pytest.mark.parametrize(
    "run",
    [
        lambda model: model(TOKENS),
        lambda model: model(TOKENS, model.make_cache()),
        lambda model: model.catch_up(model.make_cache()),
        lambda model: next(generate_step(TOKENS[0], model)),
        lambda model: dsv4_mlx.Session(model, None).generate([1, 2], max_tokens=1),
    ],
)
def test_every_way_of_calling_a_model_wires_its_memory(run, limits):
    run(small_model(num_hidden_layers=1))
    assert 123 in limits


def test_scoring_layer_by_layer_wires_memory(limits, tmp_path, monkeypatch):
    monkeypatch.setenv("DSV4_MEMORY_GB", "0.001")
    (tmp_path / "text").write_text("It was a dark night.")
    assert main(["eval", "--text", str(tmp_path / "text")]) == 0
    assert 123 in limits


def keep_alive(seconds):
    table = replace(tuning.METAL, keep_alive_seconds=seconds)
    return residency.KeepAlive(Backend(Target("metal", table)))


def test_a_blocking_wait_launches_and_leaves_no_timer_behind(limits):
    handler = signal.getsignal(signal.SIGALRM)
    with keep_alive(0.01).waiting():
        deadline = time.monotonic() + 30
        while len(limits) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
    assert len(limits) >= 3
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert signal.getsignal(signal.SIGALRM) is handler


@pytest.mark.parametrize("seconds", [0, 3600])
def test_nothing_is_launched_before_it_is_due(limits, seconds):
    keep_alive(seconds).tick()
    assert not limits
