"""Names, files, addresses, text and pages that try to make the server do more than answer."""

import asyncio
import hmac
import json
import os
import pickle
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.fake_engines import model_folder, replace_file
from tests.server.guards.clients import HELLO, hosting, opened, refusal, reply_on
from tests.server.running import wait_for  # isort: split

from kodkod.protocol.types import Failed, Finished, Output, TokenLogprob
from kodkod.server.http.keys import KeyFile

TOOLS = [{"type": "function", "function": {"name": "f"}}]
FORGERY = 'a\n\ndata: [DONE]\n\nb\r\rdata: {"forged": 1}\r\nevent: error\u2028data: 2\u2029\x85\x0b\x0c\x1c\0id: 3'


def files_under(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_p43_no_route_takes_a_name_that_leaves_its_folder(engines, tmp_path):
    model_folder(tmp_path / "outside")
    Path("outside.jinja").write_text("secret")
    Path("outside.yml").write_text("temperature: {override: 0.5}")
    for folder in ("templates", "sampler_overrides", "loras"):
        Path(folder).mkdir()
    before = files_under(tmp_path)
    with hosting(inline_model_loading=True) as server:
        for name in ("../outside", "..\\outside", "a/../../outside", f"{tmp_path}/outside", "a\0/../../outside"):
            for route, body in (
                ("model/load", {"model_name": name}),
                ("model/load", {"model_name": "b", "draft_model": {"draft_model_name": name}}),
                ("model/load", {"model_name": "b", "draft_model_name": name}),
                ("model/embedding/load", {"embedding_model_name": name}),
                ("lora/load", {"loras": [{"name": name}]}),
                ("template/switch", {"prompt_template_name": name}),
                ("template/switch", {"prompt_template_name": name + ".jinja"}),
                ("sampling/override/switch", {"preset": name}),
                ("completions", {"model": name, "prompt": "Hi"}),
            ):
                assert server.http.post(f"/v1/{route}", json=body).status_code == 400, (route, body)
        assert server.http.get("/v1/models/..%2Foutside").status_code == 404
        assert engines.names == ["a"] and server.services.presets.selected is None
        moved = {"model_dir": ".", "draft_model_dir": ".", "lora_dir": ".", "model": {"model_dir": "."}}
        for body in ({"model_name": "outside"}, {"model_name": "b", "draft_model_name": "outside"}):
            assert server.http.post("/v1/model/load", json=body | moved).status_code == 400
        server.http.post("/v1/model/load", json={"model_name": "b", "prompt_template": "../outside"})
        assert "secret" not in server.http.get("/v1/model").text
    assert files_under(tmp_path) == before


class Marking:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("marker"),)


def test_p44_nothing_is_unpickled_imported_or_built_from_a_tag(engines):
    tag = f"!!python/object/apply:os.mkdir [{os.path.abspath('marker')}]"
    pickled, coded, tagged = (model_folder(Path("models", name)) for name in ("pickled", "coded", "tagged"))
    for weights in pickled.glob("*.safetensors"):
        weights.unlink()
    (pickled / "pytorch_model.bin").write_bytes(pickle.dumps(Marking()))
    (coded / "custom.py").write_text(f"import os; os.mkdir({os.path.abspath('marker')!r})")
    classes = {name: "custom.Custom" for name in ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer")}
    for path in (coded / "config.json", coded / "tokenizer_config.json"):
        replace_file(path, json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    (tagged / "tabby_config.yml").write_text(f"model:\n  max_seq_len: {tag}")
    Path("sampler_overrides").mkdir()
    Path("sampler_overrides/tagged.yml").write_text(f"temperature:\n  override: {tag}")
    with hosting(inline_model_loading=True) as server:
        assert "safetensors" in refusal(server.post(prompt="Hi", model="pickled"))["message"]
        assert "tag" in refusal(server.post(prompt="Hi", model="tagged"))["message"]
        assert server.http.post("/v1/sampling/override/switch", json={"preset": "tagged"}).status_code == 400
        assert server.post(messages=HELLO, model="coded").is_success
    assert engines.names == ["a", "coded"] and not Path("marker").exists()


def test_p45_no_address_in_a_request_is_fetched(engines, tmp_path):
    os.mkfifo(pipe := tmp_path / "picture.png")  # whoever opened it would wait for ever
    with socket.create_server(("127.0.0.1", 0)) as mock, hosting() as server:
        for url in (f"http://127.0.0.1:{mock.getsockname()[1]}/picture.png", pipe.as_uri(), str(pipe)):
            parts = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": "Hi", "image_url": url},
                {"image": url},
                {"type": "file", "file": {"file_data": url}},
                {"type": "video_url", "video_url": {"url": url}},
            ]
            for message in [*({"content": [part]} for part in parts), {"content": "Hi", "images": [url]}]:
                assert "only text" in refusal(server.post(messages=[message]))["message"]
                assert server.http.post("/v1/token/encode", json={"text": [message]}).status_code == 400
            tools = [{"function": {"name": "f", "parameters": {"$ref": url}}}]
            for fields in ({"json_schema": {"$ref": url}}, {"tools": tools, "tool_choice": "required"}):
                assert refusal(server.post(messages=HELLO, **fields))["code"] == "invalid_constraint"
        assert not select.select([mock], [], [], 0)[0] and not engines.started[0].requests


OPENINGS = {
    "hermes": '<tool_call>{"name": "f", "arguments": {"a": [',
    "qwen3_coder": "<tool_call><function=f><parameter=a>",
    "glm4_5": "<tool_call>f<arg_key>a</arg_key><arg_value>",
    "mistral": "[TOOL_CALLS]f[ARGS]{",
    "mistral_old": "[TOOL_CALLS][",
    "llama3_json": '{"name": "f", "parameters": ',
}
UNENDED = "[f(" + "".join(f"a{n}=1, " for n in range(40))


@pytest.mark.parametrize(
    ("form", "size"), [("hermes", 5000), *(pytest.param(form, 500_000, marks=pytest.mark.slow) for form in OPENINGS)]
)
def test_p46_unended_calls_come_back_as_text_while_others_are_served(engines, form, size):
    async def script(request):
        text = texts[request.max_tokens - 1] if request.max_tokens else "ok"
        for start in range(0, len(text), 16):
            yield Output(request.id, text[start : start + 16], (5,), ())
            if request.max_tokens and start == 256:
                await served.wait()
        yield Finished(request.id, "length", 1, 0)

    opening, served = OPENINGS[form], asyncio.Event()
    texts = [UNENDED, opening + UNENDED, opening * (size // len(opening)), "<think>" * (size // 7)]
    with hosting(tool_format=form) as server, ThreadPoolExecutor(len(texts)) as pool:
        engines.started[0]._script = script
        replies = pool.map(lambda n: server.complete(messages=HELLO, tools=TOOLS, max_tokens=n + 1), range(len(texts)))
        wait_for(lambda: len(engines.started[0].requests) == len(texts))
        assert server.complete(prompt="Hi")["choices"][0]["text"] == "ok"
        server._loop.call_soon_threadsafe(served.set)
        assert [reply["choices"][0]["message"]["content"] for reply in replies] == texts


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "api_tokens.yml").write_text("api_key: [first, second]\nadmin_key: boss\n")
    path.chmod(0o600)
    return KeyFile(path)


def test_p47_no_spelling_of_a_path_passes_the_gate(engines, keys):
    spellings = ["/health/../v1/model/unload", "/health/%2e%2e/v1/model/unload", "//v1/model/unload", "/health/"]
    spellings += ["/v1/model/%75nload", "/v1/model%2Funload", "/v1/model/unload?/health", "/v1/model/unload#/health"]
    spellings += ["/v1/model/unload/", "/V1/MODEL/UNLOAD", "/v1/model/unload%0A", "/v1/model/unload;/health"]
    with hosting(keys) as server:
        for path in spellings:
            for headers in ([], ["X-Original-URL: /health", "X-Forwarded-For: 127.0.0.1"], ["x-api-key: first"]):
                with opened(server, *headers, route=path) as link:
                    status = reply_on(link).status
                assert status == 401 or (status in (307, 404) and headers == ["x-api-key: first"]), (path, status)
        assert server.host.model is not None


def test_p47_an_api_key_cannot_swap_the_model_by_naming_one(engines, keys):
    with hosting(keys, inline_model_loading=True) as server:
        server.http.headers["x-api-key"] = "first"
        assert refusal(server.post(prompt="Hi", model="b"), 401)["code"] == "admin_key_required"
        assert engines.names == ["a"]


def test_p47_every_key_is_compared_in_constant_time(engines, keys, monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda *pair: (compared.append(pair[1]), compare(*pair))[1])
    with hosting(keys) as server:
        seen = []
        for key, status in (("first", 200), ("boss", 200), ("firsT", 401), ("x", 401)):
            assert server.http.get("/v1/model", headers={"x-api-key": key}).status_code == status
            seen.append(sorted(compared))
            compared.clear()
    assert set(seen[0]) == {b"first", b"second", b"boss"} and seen == [seen[0]] * 4


def test_p48_a_foreign_page_cannot_unload_the_model(engines):
    mine = "http://mine.test"
    others = ["null", "", "http://localhost:3000", mine + ".evil.test", mine + ":81", "https://mine.test"]
    with hosting(allowed_origins=(mine,)) as server:
        for origin in [*others, server.url]:
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            for reply in (
                server.http.options("/v1/model/unload", headers=asking),
                server.http.post("/v1/model/unload", headers={"Origin": origin, "Content-Type": "text/plain"}),
            ):
                assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
        assert server.http.get("/v1/model/unload").status_code == 405  # an image tag sends no Origin
        assert server.host.model is not None
        reply = server.http.post("/v1/model/unload", headers={"Origin": mine})
        assert reply.headers["access-control-allow-origin"] == mine and server.host.model is None


@pytest.mark.parametrize(
    ("body", "fails"), [({"prompt": FORGERY, "echo": True}, False), ({"messages": HELLO}, True)], ids=["text", "chat"]
)
def test_text_cannot_forge_an_event(engines, body, fails):
    async def script(request):
        yield Output(request.id, FORGERY, (5,), (TokenLogprob(5, -1, tuple((n, -2) for n in range(384))),))
        yield Failed(request.id, FORGERY) if fails else Finished(request.id, "stop", 1, 0, "stop_string", FORGERY)

    with hosting() as server:
        engines.started[0]._script = script
        text = server.post(**body, stream=True, logprobs=True).text
    assert re.fullmatch(r"(data: [ -~]+\n\n)+", text)
    *chunks, last = re.findall("data: (.*)\n", text)
    choices = [json.loads(each)["choices"][0] for each in chunks]
    said = "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)
    assert said == FORGERY * (1 + ("prompt" in body))
    assert (json.loads(last)["error"]["message"] if fails else choices[-1]["stop_str"]) == FORGERY
    assert (last == "[DONE]") != fails


def test_text_cannot_forge_a_header(engines):
    forged = "a%0D%0ASet-Cookie:%20forged=1"
    with hosting(allowed_origins=("*",)) as server:
        replies = [server.http.get(f"/v1/{path}") for path in (forged, f"models/{forged}", f"model/?{forged}")]
        replies.append(server.http.get("/v1/model", headers={"Origin": forged, "X-Request-Id": forged}))
        replies.append(server.post(prompt="Hi", model="a\r\nSet-Cookie: forged=1", stream=True))
    assert [reply.status_code for reply in replies] == [404, 404, 307, 200, 200]
    assert not any("set-cookie" in reply.headers for reply in replies)
