import pytest
import streamed

from dsv4_mlx.cache import history
from dsv4_mlx.streaming import experts, sweep


@pytest.fixture(autouse=True)
def _cold_start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return streamed.release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="package")
def resident(folder):
    return streamed.load_model(folder)


@pytest.fixture(scope="package")
def v41(tmp_path_factory):
    return streamed.release_41(tmp_path_factory.mktemp("v41"))


@pytest.fixture
def short_sweeps(monkeypatch):
    monkeypatch.setattr(experts, "WHOLE_FROM", 24)
    monkeypatch.setattr(sweep, "CHUNK", 32)
    monkeypatch.setattr(history, "INTERVAL", 128)
