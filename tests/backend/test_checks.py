"""The first-use check blames a kernel only for its own faults, and remembers passes on disk."""

from dataclasses import dataclass, replace

import mlx.core as mx
import pytest

from dsv4_mlx.backend import Backend, Op, Target, checks, tuning
from dsv4_mlx.errors import FallbackWarning

OUT_OF_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory."
X = mx.arange(8.0)


@dataclass(frozen=True)
class Double(Op):
    """Its kernel does what the test's script says, launch by launch, and is right after that."""

    def reference(self, x):
        return 2 * x

    def kernel(self, target, x):
        target.launches += 1
        action = target.script.pop(0) if target.script else 2
        if isinstance(action, Exception):
            raise action
        return action * x

    def example(self, size):
        return (X,)


def target_with(*script, table=tuning.METAL):
    target = Target("metal", table, remembers=True)
    target.script, target.launches = list(script), 0
    return target


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "dsv4-mlx" / "checks"


def test_an_error_that_is_not_the_kernel_s_reaches_the_caller_and_leaves_no_verdict():
    backend = Backend(target_with(RuntimeError(OUT_OF_MEMORY)))
    with pytest.raises(RuntimeError, match="Insufficient Memory"):
        backend.run(Double(), X)
    assert not backend.target.verdicts
    assert mx.array_equal(backend.run(Double(), X), 2 * X) and not backend.fallbacks


def test_a_deferred_error_of_earlier_work_reaches_the_caller(monkeypatch):
    def synchronize():
        raise RuntimeError("[METAL] Command buffer execution failed: GPU Timeout Error.")

    backend = Backend(target_with())
    monkeypatch.setattr(checks.mx, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="Timeout"):
        backend.run(Double(), X)
    assert not backend.target.verdicts and not backend.target.launches


@pytest.mark.parametrize(
    "script", [[RuntimeError("[metal::Device] Unable to build metal library from source")], [3, 3]]
)
def test_a_kernel_s_own_fault_falls_back_and_is_not_remembered(script):
    with pytest.warns(FallbackWarning):
        assert mx.array_equal(Backend(target_with(*script)).run(Double(), X), 2 * X)
    assert checks.fault_of(target_with(), Double()) is None


def test_one_dropped_launch_does_not_condemn_a_kernel():
    assert checks.fault_of(target_with(0), Double()) is None


def launches_of_a_check(**options):
    target = target_with(**options)
    assert checks.fault_of(target, Double()) is None
    return target.launches


def test_a_pass_is_remembered_for_this_chip_system_table_and_source_only(monkeypatch):
    assert [launches_of_a_check(), launches_of_a_check()] == [1, 0]
    assert launches_of_a_check(table=replace(tuning.METAL, cores=10)) == 1
    for owner, name, value in [
        (checks.mx, "device_info", lambda: {"device_name": "another"}),
        (checks.mx, "__version__", "99"),
        (checks.platform, "release", lambda: "99"),
        (checks.sources, "digest", lambda: "edited"),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert [launches_of_a_check(), launches_of_a_check()] == [1, 0]


@pytest.mark.parametrize(
    "damage", [b"", b"\xff{", b"[]", b'{"version": 1, "passed": 3}', b'{"version": 2}']
)
def test_a_damaged_record_is_ignored_and_replaced(folder, damage):
    launches_of_a_check()
    (record,) = folder.iterdir()
    record.write_bytes(damage)
    assert [launches_of_a_check(), launches_of_a_check()] == [1, 0]


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.parent.write_text("a file")
    assert [launches_of_a_check(), launches_of_a_check()] == [1, 1]


def test_building_compiles_a_remembered_variant_once():
    launches_of_a_check()
    target = target_with()
    for _ in range(2):
        checks.build(target, Double())
    assert target.launches == 1
