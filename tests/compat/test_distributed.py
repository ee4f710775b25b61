"""Two real processes on loopback, through mlx-lm's `sharded_load`."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import rank
from checkpoints import tiny
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
from small_model import worst

import dsv4_mlx

LIMIT = 180
"""Seconds after which a rank counts as hung."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    dsv4_mlx.register()
    return tiny.make(tmp_path_factory.mktemp("tiny"))


def free_ports():
    """Two in a row, as `mlx.launch` takes them."""
    while True:
        with socket.socket() as first, socket.socket() as second, contextlib.suppress(OSError):
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            second.bind(("127.0.0.1", port + 1))
            return port, port + 1


def with_layers(folder, target, layers):
    """The checkpoint as a rank would have fetched it: these layers, and part of a neighbour."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    kept = [
        tensor
        for name, tensor in tiny.read(folder).items()
        if not name.startswith("layers.") or int(name.split(".")[1]) in layers or "norm" in name
    ]
    return tiny.write(target, kept)


def test_two_ranks_give_the_single_process_tokens_in_both_modes(folder, tmp_path):
    with_layers(folder, tmp_path / "files-0", [1, 2])
    with_layers(folder, tmp_path / "files-1", [0])
    launch = [sys.executable, "-c", "from mlx._distributed_utils.launch import main; main()"]
    options = ["--backend", "ring", "--hosts", "127.0.0.1", "-n", "2", "-p", str(free_ports()[0])]
    script = [sys.executable, rank.__file__, "compute", str(folder), str(tmp_path)]
    read, write = os.pipe()
    try:
        subprocess.run([*launch, *options, "--", *script], stdin=read, timeout=LIMIT, check=True)
    finally:
        os.close(read)
        os.close(write)
    with mx.stream(mx.cpu):
        model, _ = mlx_lm.load(str(folder))
        model.mtp = []
        want = rank.exercise(model)
    for mode in ("tensor", "pipeline"):
        for number in (0, 1):
            got = np.load(tmp_path / f"{mode}-{number}.npz")
            assert got["tokens"].tolist() == want["tokens"]
            assert got["batch"].tolist() == want["batch"]
            assert worst(got["trimmed"], want["trimmed"]) < 1e-4
            assert worst(got["scored"], want["scored"]) < 1e-4
            assert got["held"] < 0.85 * rank.weight_bytes(model)


@pytest.mark.parametrize(("mode", "dead"), [("tensor", 0), ("pipeline", 0), ("pipeline", 1)])
def test_a_dead_rank_gives_an_error_and_no_hang(folder, tmp_path, mode, dead):
    """Without `mlx.launch`, which would itself stop the survivor."""
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports()]))
    ranks = [
        subprocess.Popen(
            [sys.executable, rank.__file__, mode, str(folder), str(dead)],
            env=os.environ | {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(number)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in (0, 1)
    ]
    try:
        _, message = ranks[1 - dead].communicate(timeout=LIMIT)
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
    assert ranks[1 - dead].returncode != 0
    assert "connection to a peer was lost" in message


def group_of(size):
    return SimpleNamespace(size=lambda: size, rank=lambda: 0)


def test_what_cannot_be_sharded_is_refused(folder):
    model, _ = load_model(folder, lazy=True)
    with pytest.raises(dsv4_mlx.Error, match=r"\(3\) to divide o_groups"):
        model.shard(group_of(3))
    with pytest.raises(dsv4_mlx.Error, match="at most 3 ranks"):
        model.model.pipeline(group_of(4))
    linear_to_lora_layers(model, 3, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    with pytest.raises(dsv4_mlx.Error, match="Fuse it first"):
        model.shard(group_of(2))
    model.model.pipeline(group_of(2))
    with pytest.raises(dsv4_mlx.Error, match="cannot be trained"):
        model.train()(mx.array([[1]]))


def test_a_model_can_be_planned_before_its_weights_are_fetched_but_not_run(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    model, _ = load_model(tmp_path, lazy=True, strict=False)
    model.model.pipeline(group_of(2))
    assert (model.model.start_idx, model.model.end_idx) == (1, 3)
    with pytest.raises(dsv4_mlx.Error, match=r"lacks layers\.1\."):
        model(mx.array([[1]]))
