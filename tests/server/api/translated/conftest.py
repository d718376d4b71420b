import pytest


@pytest.fixture(scope="package")
def _reciter(tmp_path_factory):
    from tests.server.embedded import embedded
    from tests.server.reciting import Reciter, base_vocabulary

    with embedded() as server:
        yield Reciter(server, base_vocabulary(tmp_path_factory.mktemp("vocabulary")), context=16384)


@pytest.fixture
def reciter(_reciter):
    _reciter.server.services.notices._given.clear()
    return _reciter
