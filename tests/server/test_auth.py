"""api_tokens.yml and the gate in front of the routes."""

import re

import pytest

from tests.server.embedded import embedded  # isort: split

from kodkod.errors import KodkodError
from kodkod.server.auth import KeyFile

KEYS = "api_key:\n  - first\n  - 0012\nadmin_key: boss\n"
OPEN = {"/health", "/health/live", "/health/ready", "/.well-known/serviceinfo"}
ADMIN = {"/v1/download", "/v1/template/switch", "/v1/sampling/override/switch"}
ADMIN |= {f"/v1/{thing}/load" for thing in ("model", "model/embedding", "lora")}
ADMIN |= {f"/v1/{thing}/unload" for thing in ("model", "model/embedding", "lora", "template", "sampling/override")}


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


def test_a_file_that_others_could_read_is_made_private_at_start_and_after_an_edit(tmp_path):
    path = tmp_path / "api_tokens.yml"
    path.write_text(KEYS)
    path.chmod(0o664)
    file = KeyFile(path)
    assert path.stat().st_mode & 0o777 == 0o600 and path.read_text() == KEYS
    path.write_text("api_key: newer\n")
    path.chmod(0o644)
    assert file.keys().api == ("newer",) and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("mode", "warned"), [(0o440, False), (0o444, True)])
def test_anothers_file_is_left_alone(tmp_path, monkeypatch, caplog, mode, warned):
    path = tmp_path / "api_tokens.yml"
    path.write_text(KEYS)
    path.chmod(mode)
    monkeypatch.setattr("os.geteuid", lambda: path.stat().st_uid + 1)
    assert KeyFile(path).keys().admin == ("boss",) and path.stat().st_mode & 0o777 == mode
    assert ("chmod 600" in caplog.text) == warned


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


def test_p47_each_route_has_its_level(server, path):
    path.write_text(KEYS)
    routes = [(method.upper(), route) for route, item in server.app.openapi()["paths"].items() for method in item]
    assert {route for _, route in routes} > OPEN | ADMIN
    for method, route in [*routes, ("GET", "/docs"), ("GET", "/health/x"), ("POST", "/v1/model/unload/")]:
        keys = [{}, {"x-api-key": "first"}, {"Authorization": "Bearer first"}, {"Authorization": "Bearer boss"}]
        refused = [server.http.request(method, route, headers=key).status_code == 401 for key in keys]
        assert refused == [route not in OPEN, route in ADMIN, route in ADMIN, False], route


@pytest.mark.parametrize(
    ("headers", "may_change", "rank"),
    [
        ({"x-admin-key": "boss"}, True, None),
        ({"x-api-key": "boss"}, False, "admin"),
        ({"x-api-key": "first", "x-admin-key": "boss"}, True, "admin"),
        ({"x-api-key": "first", "Authorization": "Bearer boss"}, True, "api"),
        ({"x-admin-key": "first", "Authorization": "Bearer boss"}, False, "api"),
    ],
)
def test_which_header_counts(server, path, headers, may_change, rank):
    path.write_text(KEYS)
    assert server.http.post("/v1/sampling/override/unload", headers=headers).is_success == may_change
    assert server.http.get("/v1/auth/permission", headers=headers).json().get("permission") == rank


def preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    return server.http.options("/v1/sampling/override/unload", headers=headers)


def test_any_page_may_try_a_key(server):
    assert preflight(server, "http://page.test").headers["access-control-allow-origin"] == "http://page.test"
    refused = server.http.get("/v1/models", headers={"Origin": "http://page.test"})
    assert refused.status_code == 401 and "access-control-allow-origin" in refused.headers


@pytest.mark.parametrize("allowed", [(), ("http://Mine.test/",)])
def test_p48_without_keys_only_configured_pages_get_in(allowed):
    with embedded(allowed_origins=allowed) as server:
        assert server.http.get("/v1/auth/permission").json() == {"permission": "admin"}
        for origin, expected in (("http://page.test", 403), ("http://mine.test", 200 if allowed else 403)):
            posted = server.http.post("/v1/sampling/override/unload", headers={"Origin": origin})
            assert (preflight(server, origin).status_code, posted.status_code) == (expected, expected)


def test_an_edit_takes_effect_and_a_broken_one_does_not(server, path):
    for content in ("api_key: newer\n", "api_key: [other\n", ""):
        path.write_text(content)
        assert [status(server, {"x-api-key": key}) for key in ("newer", "first", "")] == [200, 401, 401]


@pytest.mark.parametrize("content", ["", "api_key:\nadmin_key: ''\n", "api_key: ['', ~]", "just text"])
def test_a_file_without_keys_is_refused(tmp_path, content):
    (tmp_path / "api_tokens.yml").write_text(content)
    with pytest.raises(KodkodError, match=r"api_tokens\.yml"):
        KeyFile(tmp_path / "api_tokens.yml")
