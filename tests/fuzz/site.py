"""A server with something for every route to act on, and a body that each route accepts."""

from contextlib import contextmanager
from pathlib import Path

from tests.server.embedded import embedded  # isort: split

from kodkod.server.http.keys import KeyFile
from tests import tiny
from tests.chat.chatting import TOOLS
from tests.hub.fake_hub import REPO, hub_with, point_client_at
from tests.text.vocabularies import QWEN_INFILL, renamed

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/embeddings": {"input": "hello"},
    "/infill": {"input_prefix": "a = ", "input_suffix": "\nprint(a)", "n_predict": 4},
    **{
        f"{version}/rerank": {"query": "cat", "documents": ["a dog", {"text": "a cat"}]}
        for version in ("/v1", "/v2", "")
    },
    **{
        f"/api/{path}": {"prompt": "Hello", "memory": "A tale.", "max_length": 4}
        for path in ("v1/generate", "latest/generate", "extra/generate/stream")
    },
    "/api/extra/tokencount": {"prompt": "Hello"},
    "/api/extra/abort": {"genkey": "a"},
    "/api/extra/generate/check": {"genkey": "a"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 4},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/api/chat": {"messages": MESSAGES, "options": {"num_predict": 4}},
    "/api/generate": {"prompt": "Hello", "options": {"num_predict": 4}},
    "/api/show": {"model": "a:latest"},
    "/api/embed": {"input": ["hello"]},
    "/api/embeddings": {"prompt": "hello"},
    "/v1/token/encode": {"text": MESSAGES},
    "/v1/token/decode": {"tokens": [40]},
    "/v1/model/load": {"model_name": "a"},
    "/v1/lora/load": {"loras": [{"name": "lora"}]},
    "/v1/model/embedding/load": {"embedding_model_name": "embedder"},
    "/v1/template/switch": {"prompt_template_name": "chatml"},
    "/v1/sampling/override/switch": {"preset": "safe_defaults"},
    "/v1/download": {"repo_id": REPO, "revision": "4.0bpw"},
}
WITH_TOOLS = {"tools": TOOLS, "tool_choice": "required"}


@contextmanager
def site(monkeypatch):
    """In the working directory, which has models/a. Requests carry the admin key, and downloads stay on loopback."""
    for folder in ("loras/lora", "models/embedder"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    renamed(Path("models/a"), QWEN_INFILL)
    keys = KeyFile(Path("api_tokens.yml"))
    with hub_with(tiny.TOKENIZER) as hub, embedded(keys) as server:
        point_client_at(hub, Path("hub").absolute(), monkeypatch)
        server.key, server.api_key = keys.keys().admin[0], keys.keys().api[0]
        server.http.headers["Authorization"] = f"Bearer {server.key}"
        for path in ("/v1/model/load", "/v1/model/embedding/load"):
            assert '"finished"' in server.http.post(path, json=BODIES[path]).text
        server.spec = closed(server.http.get("/openapi.json").json())
        yield server


def operations(spec):
    """Each method, path and description. Whatever unloads comes last."""
    found = [(method, path, each) for path, methods in spec["paths"].items() for method, each in methods.items()]
    return sorted(found, key=lambda entry: (entry[1].endswith("/unload"), entry[1] == "/v1/model/unload"))


def closed(schema):
    """With no field allowed in a reply but those that it lists, so that one which the spec lacks is noticed."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: closed(value) for key, value in schema.items()}
    is_record = "properties" in schema and "title" not in schema
    return copy | {"additionalProperties": False} if is_record else copy
