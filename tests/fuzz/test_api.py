"""Schemathesis against our own OpenAPI document: no fault of the server, no hang, and replies as described.

Bodies that are generated freely seldom name a model that exists, or hold a grammar that compiles. So most are laid over
a body that works, a few fields at a time.
"""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.fuzz.site import BODIES, MESSAGES, WITH_TOOLS, operations, site  # isort: split

from tests import tiny
from tests.chat.chatting import WEATHER, calling
from tests.embeddings.tiny import embedding_model
from tests.engine.lora.adapters import random_adapter
from tests.fuzz.test_settings import TEXTS
from tests.fuzz.trials import DEEP, mutated

pytestmark = pytest.mark.slow

SEED = int(os.environ.get("KODKOD_FUZZ_FIRST", 0))
PATIENCE = 120  # seconds for one reply
GENERATING = ("/v1/completions", "/v1/chat/completions")
_FOR_BOTH = [
    {"stream": True, "stream_options": {"include_usage": True}},
    {"logprobs": 3, "top_logprobs": 2, "n": 2, "echo": True},
    {"json_schema": WEATHER},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER}}},
    {"regex_pattern": "[a-z]{2,5}é"},
    {"grammar_string": 'root ::= "a" | "b" root'},
    {"guided_choice": ["yes", "no"], "token_healing": True},
    {"banned_strings": ["a", "e "], "min_tokens": 2, "stop": ["x", 40]},
    {"logit_bias": {"40": 5.0, "2": -100}, "allowed_tokens": [40, 41, 2]},
    {"dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 1, "dry_range": 8, "dry_sequence_breakers": ["a"]},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "penalty_range": 4, "repetition_decay": 2},
    {"mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.2},
    {"min_temp": 0.5, "max_temp": 1.5, "temp_exponent": 2.0, "smoothing_factor": 0.3, "smoothing_curve": 2.0},
    {"xtc_probability": 1, "top_k": 5, "top_a": 0.1, "top_n_sigma": 1.0, "tfs": 0.9, "skew": 0.5, "seed": 1},
    {"adaptive_target": 0.3, "adaptive_decay": 0.5, "loop_detect_window": 4},
]


def _recorded(dialect):
    """Each field of a dialect's recorded requests, with few enough tools for a small context."""
    paths = sorted((Path(__file__).parents[1] / "data/requests" / dialect).iterdir())
    bodies = [json.loads(path.read_bytes())["body"] or {} for path in paths]
    return [
        {name: value[2:4] or value if name == "tools" else value} for body in bodies for name, value in body.items()
    ]


LIKELY = {
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens"), _recorded("anthropic")),
    **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), _recorded("responses")),
    **dict.fromkeys(("/api/chat", "/api/generate"), _recorded("ollama")),
    "/v1/completions": [*_FOR_BOTH, {"prompt": [[40, 41], "a"]}, {"suffix": "end"}],
    "/v1/chat/completions": [
        *_FOR_BOTH,
        *[WITH_TOOLS] * 3,
        *[{"messages": MESSAGES + calling(("weather", {"city": "Oslo"}))}] * 3,
        {"messages": [*MESSAGES, {"role": "assistant", "content": [{"type": "text", "text": "Well "}]}]},
        {"reasoning": {"effort": "low", "max_tokens": 1}, "template_vars": {"a": 1}, "response_prefix": "<think>"},
    ],
    "/infill": [
        {"input_extra": [{"filename": "a", "text": "b"}], "n_indent": 2, "response_fields": ["timings/prompt_n"]}
    ],
    "/api/v1/generate": [{"max_context_length": 8, "banned_tokens": ["a"], "singleline": True, "genkey": "a", "n": 2}],
    "/v1/rerank": [{"top_n": 1, "return_documents": True, "max_tokens_per_doc": 2, "instruction": "Find"}],
    "/v1/token/encode": [{"text": MESSAGES + calling(("now", {})), "template_vars": {"tools": WITH_TOOLS["tools"]}}],
    "/v1/model/load": [
        {"draft_model": {"name": "b"}},
        {"template_vars_force": {"a": 1}},
        {"prompt_template": "chatml"},
    ],
    "/v1/lora/load": [{"loras": [{"name": "lora", "scaling": 0.5}, {"name": "lora"}]}],
    "/v1/download": [{"folder_name": "new/one", "include": ["*.json"], "exclude": ["tok*"], "timeout": 30}],
    "/v1/sampling/override/switch": [
        {"preset": "", "overrides": {name: {"override": value, "force": True} for name, value in fields.items()}}
        for fields in _FOR_BOTH
    ],
}


def generated(operation, count):
    """Cases from Schemathesis, of which a quarter break the schema on purpose."""
    from hypothesis import HealthCheck, Phase, given, seed, settings
    from schemathesis import GenerationMode

    cases = []
    modes = {GenerationMode.POSITIVE: count} | ({GenerationMode.NEGATIVE: count // 3} if operation.body else {})
    for mode, wanted in modes.items():
        limits = settings(
            max_examples=max(wanted, 1),
            phases=[Phase.generate],
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        seed(SEED)(limits(given(operation.as_strategy(mode))(lambda case: cases.append(case))))()
    return cases


def steered(chance, path, body):
    if not isinstance(body, dict) or chance.random() < 0.15:
        return body
    kept = dict(chance.sample(list(body.items()), min(len(body), chance.choice([0, 1, 2, 4]))))
    for likely in chance.choices(LIKELY.get(path, [BODIES[path]]), k=chance.randrange(4)):
        changed = mutated(chance, likely)
        kept |= changed if isinstance(changed, dict) and is_sendable(changed) and chance.random() < 0.6 else likely
    if path == "/v1/model/load":
        kept = {name: chance.choice([value, chance.choice(TEXTS)]) for name, value in kept.items()}
    return BODIES[path] | kept if chance.random() < 0.3 else {**kept, **BODIES[path]} | _but_names(kept, path)


def _but_names(fields, path):
    """Without the fields that must name something real, or that would make a reply long."""
    return {
        name: value
        for name, value in fields.items()
        if name not in BODIES[path] or name in ("messages", "input", "preset")
    }


def is_sendable(value):
    return not any(word in repr(value) for word in ("nan", "inf", DEEP))


def exercise(server, counts):
    """Sends `counts(path)` cases to each route. Returns how many of each route's succeeded."""
    schemathesis = pytest.importorskip("schemathesis")
    from schemathesis.specs.openapi import checks

    conformance = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
    schema, chance, successes = schemathesis.openapi.from_dict(server.spec), random.Random(SEED), Counter()
    schema.validate()
    headers = {"Authorization": f"Bearer {server.key}"}
    for method, path, _ in operations(server.spec):
        for case in generated(schema[path][method], counts(path)):
            case.headers.clear()  # its keys would stop the request at the gate
            if path in BODIES:
                case.body = steered(chance, path, case.body)
            response = case.call(server.url, headers=headers, timeout=PATIENCE)
            fault = response.status_code >= 500 or '"type":"server_error"' in response.text
            assert not fault or "not_loaded" in response.text, (path, case.body, response.text)
            case.validate_response(response, checks=conformance)
            successes[path] += response.status_code == 200 and 'data: {"error":' not in response.text
            if path == "/v1/sampling/override/switch":
                assert server.post(**BODIES["/v1/completions"]).status_code in (200, 400), case.body
        if path in ("/v1/model/load", "/v1/model/embedding/load"):
            assert '"finished"' in server.http.post(path, json=BODIES[path]).text
    return successes


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_every_route_with_scripted_engines(scripted):
    successes = exercise(scripted, lambda path: 20 if path in GENERATING else 45)
    answering = {path for _, path, operation in operations(scripted.spec) if "200" in operation["responses"]}
    assert all(successes[path] for path in answering if "{" not in path), successes


def test_every_route_with_a_real_model(monkeypatch):
    pytest.importorskip("sentence_transformers")
    random_adapter(Path("loras/lora"), tiny.dense(Path("models/a"), max_position_embeddings=1024))
    embedding_model(Path("models/embedder"))
    many = int(os.environ.get("KODKOD_FUZZ_REQUESTS", 120))
    with site(monkeypatch) as server:
        successes = exercise(server, lambda path: many if path in GENERATING else 1 if "/model/" in path else 12)
        assert "kodkod_engine_restarts_total 0.0" in server.http.get("/metrics").text
    assert all(successes[path] > many / 2 for path in GENERATING), successes
