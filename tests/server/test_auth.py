"""api_tokens.yml and the gate in front of the routes."""

import re

import pytest

from tests.server.embedded import embedded  # isort: split

from kodkod.errors import KodkodError
from kodkod.server.auth import KeyFile

KEYS = "api_key:\n  - first\n  - 0012\nadmin_key: boss\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "api_tokens.yml"


@pytest.fixture(scope="module")
def server(path):
    with embedded(KeyFile(path)) as server:
        yield server


def status(server, headers):
    return server.http.get("/v1/models", headers=headers).status_code


def test_a_new_file_is_private_and_is_kept(tmp_path):
    path = tmp_path / "api_tokens.yml"
    keys = KeyFile(path).keys()
    assert path.stat().st_mode & 0o777 == 0o600
    assert len(set(re.findall(r"_key: '([0-9a-f]{32})'", path.read_text()))) == 2
    assert KeyFile(path).keys() == keys


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Authorization": "Bearer first"}, 200),
        ({"Authorization": "bEARER 0012"}, 200),
        ({"Authorization": "Bearer boss"}, 200),
        ({"x-api-key": "first", "Authorization": "Bearer wrong"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer firs"}, 401),
        ({"Authorization": "Basic first"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
        ({"x-admin-key": "boss"}, 401),
    ],
)
def test_headers(server, path, headers, expected):
    path.write_text(KEYS)
    assert status(server, headers) == expected


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions", "/v1/models", "/docs", "/health/x", "/"])
def test_every_path_but_health_needs_a_key(server, route):
    assert server.http.post(route).json()["error"]["code"] == "invalid_api_key"
    assert server.http.get("/health").json()["status"] == "unhealthy"


def test_an_edit_takes_effect_and_a_broken_one_does_not(server, path):
    for content in ("api_key: newer\n", "api_key: [other\n", ""):
        path.write_text(content)
        assert [status(server, {"x-api-key": key}) for key in ("newer", "first", "")] == [200, 401, 401]


@pytest.mark.parametrize("content", ["", "api_key:\nadmin_key: ''\n", "api_key: ['', ~]", "just text"])
def test_a_file_without_keys_is_refused(tmp_path, content):
    (tmp_path / "api_tokens.yml").write_text(content)
    with pytest.raises(KodkodError, match=r"api_tokens\.yml"):
        KeyFile(tmp_path / "api_tokens.yml")
