import pytest

from tests.server.conftest import empty_working_directory, engines  # noqa: F401


@pytest.fixture
def scripted(engines, monkeypatch):  # noqa: F811
    """A `site` whose engines are scripted."""
    from tests.fuzz.site import site
    from tests.server.test_admin import FakeEmbedder

    monkeypatch.setattr("kodkod.server.embedding_host.Embedder", FakeEmbedder)
    with site(monkeypatch) as server:
        server.engines = engines
        yield server
