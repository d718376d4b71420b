import pytest


@pytest.fixture(autouse=True)
def empty_working_directory(monkeypatch, tmp_path_factory):
    """A checkout that has served holds a user's models, templates and presets, which a server would list."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """Scripted engines, and a working directory with the models a, b and huge, which never fits."""
    from tests.server.fake_engines import FakeEngines, model_folder

    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "huge"):
        model_folder(tmp_path / "models" / name)
    monkeypatch.setattr("kodkod.server.hosting.host.EngineClient", engines := FakeEngines())
    return engines
