import pytest
import streamed


@pytest.fixture(autouse=True)
def _cold_start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return streamed.release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="package")
def resident(folder):
    return streamed.load_model(folder)
