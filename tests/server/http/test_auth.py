"""The gates in front of the routes."""

from pathlib import Path

import pytest

from tests.server.embedded import embedded  # isort: split

from fastapi import Request

from kodkod.server.http.auth import caller
from kodkod.server.http.keys import KeyFile

KEYS = "api_key:\n  - first\n  - 0012\nadmin_key: boss\n"
OPEN = {"/health", "/health/live", "/health/ready", "/.well-known/serviceinfo"}
OPEN |= {"/", "/api/version"}
OPEN |= {"/api/extra/version", "/api/extra/abort"}  # the second only without a body
OPEN |= {
    f"/api/{version}/{name}"
    for version in ("v1", "latest")
    for name in ("info/version", "model", "config/soft_prompt", "config/soft_prompts_list")
}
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


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Authorization": "Bearer first"}, 200),
        ({"Authorization": "bEARER 0012"}, 200),
        ({"Authorization": "Bearer boss"}, 200),
        ({"x-api-key": "first", "Authorization": "Bearer wrong"}, 200),
        ({"x-api-key": "wrong", "Authorization": "Bearer first"}, 200),
        ({"x-admin-key": "wrong", "x-api-key": "first"}, 200),
        ([("x-api-key", "wrong"), ("x-api-key", "first")], 200),
        ([("Authorization", "Basic cHJveHk6"), ("Authorization", "Bearer first")], 200),
        ({"x-api-key": "wrong", "Authorization": "Bearer wrong"}, 401),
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
        ({"x-admin-key": "first", "Authorization": "Bearer boss"}, True, "admin"),
        ({"x-api-key": "wrong", "Authorization": "Bearer boss"}, True, "admin"),
        ({"x-admin-key": "first", "Authorization": "Bearer first"}, False, "api"),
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


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_text(""),
        lambda path: path.write_text("# api_key: first\n# admin_key: boss\n"),
        lambda path: path.write_text("api_key: [first\nadmin_key: boss\n"),
        lambda path: path.write_text("api_kye: first\nadmin_key: boss\n"),
    ],
)
def test_no_key_works_while_the_file_is_not_whole_and_the_log_says_why_once(server, path, caplog, damage):
    def statuses():
        return [status(server, {"x-api-key": key}) for key in ("first", "boss", "")]

    path.write_text(KEYS)
    assert statuses() == [200, 200, 401]
    damage(path)
    assert statuses() == [401, 401, 401] and server.http.get("/health/live").status_code == 200
    [said] = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "No key works" in said and "api_tokens.yml" in said
    path.write_text(KEYS)
    assert statuses() == [200, 200, 401]


def test_an_admin_route_needs_the_admin_key_however_the_router_comes_to_match_it(path):
    path.write_text(KEYS)
    with embedded(KeyFile(path)) as server:
        route = server.app.router.middleware_stack

        async def lenient(scope, receive, send):  # as Starlette was up to 1.11.0
            await route({**scope, "path": scope["path"].removesuffix("\n")}, receive, send)

        server.app.router.middleware_stack = lenient
        for each in ADMIN:
            assert server.http.post(f"{each}%0A", headers={"Authorization": "Bearer first"}).status_code == 401, each
        assert server.http.post("/v1/sampling/override/unload%0A", headers={"x-admin-key": "boss"}).is_success


def test_a_caller_is_known_by_the_key_that_matched(path):
    path.write_text(KEYS)
    with embedded(KeyFile(path)) as server:

        @server.app.get("/who")
        def who(request: Request):
            return caller(request).decode()

        for headers in ({"x-api-key": "wrong", "Authorization": "Bearer 0012"}, {"x-api-key": "0012"}):
            assert server.http.get("/who", headers=headers).json() == "0012"
