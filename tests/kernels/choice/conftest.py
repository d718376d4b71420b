import pytest


@pytest.fixture(autouse=True)
def unpinned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KODKOD_CANDIDATES", raising=False)
