"""Shared fixtures. Kernels run on the GPU where there is one, and in the emulator elsewhere."""

import contextlib
import ctypes
import json
import os
import platform
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

# The references must be true float32 for the tight limits to mean anything.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if sys.platform == "linux":
    if platform.machine() == "x86_64":
        # The order of a float32 sum decides rounding ties, so every CPU gets the same BLAS kernels,
        # unless the environment has chosen others. A test that needs one order uses `exact_sums`.
        os.environ.setdefault("OPENBLAS_CORETYPE", "Sandybridge")
    # MLX wakes a thread for every op. Without preemption on waking, that takes a tenth less time.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # MLX's CPU wheel bundles a slow BLAS. One that is loaded first takes its place.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        # And likewise in the notebooks' kernels and other child processes.
        os.environ.setdefault("LD_PRELOAD", "libopenblas.so.0")

import emulator
import numpy as np
import pytest
from checkpoints.release import make_checkpoint
from checkpoints.release_v41 import write_checkpoint

from dsv4_mlx.backend import Backend, Target, targets, tuning

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests without a GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow") or targets.available():
        return
    for item in items:
        mark = item.get_closest_marker("slow")
        if mark and (not mark.args or any(fnmatch(item.callspec.id, case) for case in mark.args)):
            item.add_marker(pytest.mark.skip(reason="needs a GPU or --slow"))


@dataclass
class Golden:
    folder: Path
    arrays: dict
    case: dict


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """golden(name): a seeded checkpoint, with the logits that DeepSeek's code gives for it."""
    made = {}

    def get(name):
        if name not in made:
            v41 = name.startswith("v41")
            source = TESTS / "goldens" / ("v41" if v41 else "v4") / name
            folder, make = (
                tmp_path_factory.mktemp(name),
                write_checkpoint if v41 else make_checkpoint,
            )
            case = json.loads((source / "case.json").read_text())
            make(json.loads((source / "config.json").read_text()), case["seed"], folder)
            made[name] = Golden(folder, dict(np.load(source / "golden.npz")), case)
        return made[name]

    return get


@pytest.fixture(scope="session")
def shared_dir():
    """The folder beside the checkout that holds other people's configs and tensor listings."""
    folder = TESTS.parents[1] / "shared"
    if not (folder / "formats").is_dir():
        pytest.skip("the published configs and tensor listings are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def target():
    """The GPU, or else Metal in the emulator."""
    if gpu := targets.available():
        return gpu
    if not emulator.SUPPORTED:
        pytest.skip("there is no GPU, and the emulator needs Linux on x86-64")
    return Target("metal", tuning.table_for("metal"), builder=emulator.metal_kernel, lazy=False)


@pytest.fixture(autouse=True)
def _same_thread_orders():
    emulator.seed(0)


@pytest.fixture
def kernels(target):
    """A backend that runs every op on its kernel or fails. Assign it to `model.backend`."""
    return Backend(target, strict=True)


@pytest.fixture
def prefill_kernels(target):
    """The same with a table by which nine tokens already take the kernels of a long prompt."""
    return Backend(replace(target, tuning=replace(target.tuning, matvec_tokens=8)), strict=True)
