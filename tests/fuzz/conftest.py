from dataclasses import replace

import pytest

from tests.server.conftest import empty_working_directory, engines  # noqa: F401


@pytest.fixture
def scripted(engines, monkeypatch):  # noqa: F811
    """A `site` whose engines are scripted, and keep no request open."""
    from tests.fuzz.site import site
    from tests.server.fake_engines import FakeEngine
    from tests.server.hosting.test_admin import FakeEmbedder

    reply = FakeEngine._reply
    monkeypatch.setattr("kodkod.server.hosting.embedding_host.Embedder", FakeEmbedder)
    monkeypatch.setattr(FakeEngine, "_reply", lambda self, request: reply(self, replace(request, min_tokens=0)))
    with site(monkeypatch) as server:
        server.engines = engines
        yield server
