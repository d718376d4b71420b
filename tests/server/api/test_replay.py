"""Every recorded client request, sent as it was to a real server in a TabbyAPI user's folder.

Replies are checked with the OpenAI SDK's own types, and for what TabbyAPI's clients read besides.
"""

import base64
import json
import struct
from pathlib import Path

import pytest

from tests.server.fake_engines import TINY, model_folder, replace_file
from tests.server.running import events, serving  # isort: split

from tests.embeddings.tiny import DIMENSIONS, embedding_model
from tests.hub.fake_hub import REPO, hub_with

types = pytest.importorskip("openai.types")
chat_types = pytest.importorskip("openai.types.chat")
jsonschema = pytest.importorskip("jsonschema")

REQUESTS = Path(__file__).parents[2] / "data/requests"
CAPTURES = {path.stem: json.loads(path.read_text()) for path in sorted(REQUESTS.glob("*.json"))}
LAST = ["curl-template-switch", "curl-override-switch", "sillytavern-text-model-switch"]
LAST += ["curl-model-unload", "curl-model-load"]
FILES = {
    "api_tokens.yml": "api_key: dummy-api-key\nadmin_key: dummy-admin-key\n",
    "config.yml": """
model:
  model_name: test-model
  inline_model_loading: true
  devices: [cpu]
sampling:
  override_preset: short
lora:
  loras: [{name: , scaling: 1.0}]
embeddings:
  embedding_model_name: embed
""",
    # A model with random weights seldom ends a reply by itself.
    "sampler_overrides/short.yml": "max_tokens: {override: 12, force: true}",
    "templates/chatml.jinja": "{% for message in messages %}{{ message.content }}{% endfor %}",
}
CONTEXT = 16384  # with room for Open WebUI's built-in tools
CONSTRAINED = {"max_tokens": {"override": 200, "force": True}}
ADMIN = {"x-admin-key": "dummy-admin-key", "x-api-key": "dummy-admin-key"}
TIMINGS = ("prompt_time", "completion_time", "total_time", "prompt_tokens_per_sec", "completion_tokens_per_sec")


def test_every_recorded_request(tmp_path, subtests):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("test-model", "other-model"):
        config = model_folder(tmp_path / "models" / name) / "config.json"
        replace_file(config, json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": CONTEXT}))
    embedding_model(tmp_path / "models/embed")
    with hub_with(TINY) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        with serving(cwd=tmp_path, env=variables) as server:
            del server.http.headers["Authorization"]
            for name in [name for name in CAPTURES if name not in LAST] + LAST:
                with subtests.test(name):
                    replay(server, name, tmp_path)
            assert "Traceback" not in server.output()
    assert (tmp_path / "config.yml").read_text() == FILES["config.yml"]


def replay(server, name, cwd):
    capture = CAPTURES[name]
    path, body = capture["path"], capture["body"]
    if path == "/v1/download":
        body = body | {"repo_id": REPO}
    constrained = bool(body) and (schema_of(body) or body.get("tool_choice") == "required")
    if constrained:
        server.http.post("/v1/sampling/override/switch", json={"overrides": CONSTRAINED}, headers=ADMIN)
    response = server.http.request(capture["method"], path, json=body, headers=capture["headers"])
    if constrained:
        server.http.post("/v1/sampling/override/switch", json={"preset": "short"}, headers=ADMIN)

    if name == "openwebui-image":
        assert response.status_code == 400 and "vision" in response.json()["error"]["message"].lower()
        return
    assert response.status_code == 200, response.text
    if path.endswith("/completions"):
        check_generation(body, response)
    elif path == "/v1/embeddings":
        check_embeddings(body, response.json())
    elif path == "/v1/download":
        weights = cwd / response.json()["download_path"] / "output.safetensors"
        assert weights.read_bytes() == (TINY / "output.safetensors").read_bytes()
    else:
        check_other(path, response, lambda route: server.http.get(route, headers=ADMIN))


def schema_of(body):
    return body.get("json_schema") or body.get("response_format", {}).get("json_schema", {}).get("schema")


def check_generation(body, response):
    chat, streamed = "messages" in body, bool(body.get("stream"))
    assert response.headers["content-type"].startswith("text/event-stream" if streamed else "application/json")
    *parts, last = events(response) if streamed else (response.json(), "[DONE]")
    assert last == "[DONE]" and len({part["id"] for part in parts}) == 1
    for part in parts:
        assert part["model"] == body.get("model", "test-model")
        if chat:
            (chat_types.ChatCompletionChunk if streamed else chat_types.ChatCompletion).model_validate(
                part, strict=True
            )
        else:  # the SDK has no type for a text chunk, whose finish_reason is null
            ended = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in part["choices"]]
            types.Completion.model_validate(part | {"choices": ended}, strict=True)
    if not streamed or body.get("stream_options"):
        usage = (parts.pop() if streamed else parts[0])["usage"]
        assert 0 <= usage["prompt_tokens_details"]["cached_tokens"] < usage["prompt_tokens"] < usage["total_tokens"]
        assert all(isinstance(usage[name], int | float) for name in TIMINGS)
    assert not streamed or all(len(part["choices"]) == 1 for part in parts)
    choices = [choice for part in parts for choice in part["choices"]]
    assert {choice["index"] for choice in choices} == set(range(body.get("n") or 1))
    for index in range(body.get("n") or 1):
        check_choice(body, [choice for choice in choices if choice["index"] == index])


def check_choice(body, pieces):
    assert [piece["finish_reason"] is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert pieces[-1]["eos_reason"] in ("stop_token", "stop_string", "max_new_tokens")
    messages = [piece.get("delta", piece.get("message", {"content": piece.get("text")})) for piece in pieces]
    assert "prompt" in body or messages[0]["role"] == "assistant"
    text = "".join(message.get("content") or "" for message in messages)
    if schema := schema_of(body):
        jsonschema.validate(json.loads(text), schema)
    if body.get("grammar_string"):
        assert text in ("yes", "no")
    if body.get("tool_choice") == "required":
        call = messages[0]["tool_calls"][0]["function"]
        assert (pieces[-1]["finish_reason"], call["name"], call["arguments"]) == ("tool_calls", "get_number", "{}")
    if body.get("logprobs"):
        for scored in [piece["logprobs"] for piece in pieces if piece["logprobs"]] or [None] * bool(text):
            (top,) = scored["top_logprobs"] if "prompt" in body else [one["top_logprobs"] for one in scored["content"]]
            assert len(top) >= (body.get("top_logprobs") or body["logprobs"])


def check_embeddings(body, reply):
    (entry,) = reply["data"]
    if body.get("encoding_format") == "base64":
        entry["embedding"] = list(struct.unpack(f"<{DIMENSIONS}f", base64.b64decode(entry["embedding"])))
    types.CreateEmbeddingResponse.model_validate(reply, strict=True)
    assert sum(value**2 for value in entry["embedding"]) == pytest.approx(1, abs=1e-4)
    assert reply["model"] == "embed" and reply["usage"]["prompt_tokens"] > 5


def check_other(path, response, get):
    reply = list(events(response)) if path == "/v1/model/load" else response.json()
    match path:
        case "/v1/models" | "/v1/model/list":
            assert reply["object"] == "list"
            assert next(types.Model.model_validate(card, strict=True).id for card in reply["data"]) == "test-model"
        case "/v1/model":
            assert (reply["id"], reply["parameters"]["max_seq_len"]) == ("test-model", CONTEXT)
        case "/props":
            assert reply["default_generation_settings"] == {"n_ctx": CONTEXT} and reply["total_slots"] == 32
            assert reply["chat_template"] == json.loads((TINY / "tokenizer_config.json").read_text())["chat_template"]
        case "/v1/auth/permission":
            assert reply == {"permission": "admin"}
        case "/v1/token/encode":
            assert reply["length"] == len(reply["tokens"]) > 0
        case "/v1/token/decode":
            assert reply == {"text": ")*+"}
        case "/v1/template/switch":
            assert reply is None and get("/v1/model").json()["parameters"]["prompt_template"] == "chatml"
        case "/v1/sampling/override/switch":
            assert reply is None and get("/v1/sampling/overrides").json()["overrides"].keys() == {"top_p", "stop"}
        case "/v1/model/unload":
            assert reply is None and get("/v1/model").status_code == 503
        case "/v1/model/load":
            assert [step["status"] for step in reply] == ["processing"] * reply[0]["modules"] + ["finished"]
            parameters = get("/v1/model").json()["parameters"]
            assert [parameters[key] for key in ("max_seq_len", "cache_size", "cache_mode")] == [4096, 4096, "Q8"]
        case _:
            pytest.fail(f"No check is written for {path}")
