"""What sampler and constraint fields become, and where the values that a request omits come from."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.embedded import embedded
from tests.server.fake_engines import replace_file  # isort: split

from kodkod.errors import KodkodError
from kodkod.protocol.types import Constraint, Request, Sampling
from kodkod.server.hosting.served import ModelToLoad

REQUESTS = Path(__file__).parents[2] / "data/requests"
SCHEMA = {"type": "object", "required": ["a"]}


@contextmanager
def hosting(engines, **settings):
    with embedded(**settings) as server:
        server.call(server.host.load(lambda _: ModelToLoad("a", Path("models/a"), server.services.settings)))
        engines.started[0].finish.set()

        def sent(**body):
            server.complete(**{"prompt": "Hi"} | body | {"stream": False})
            return engines.started[0].requests[-1]

        server.sent = sent
        yield server


@pytest.fixture
def server(engines):
    with hosting(engines) as server:
        yield server


def value_of(request, name):
    return getattr(request if hasattr(Request, name) else request.sampling, name)


# The names in a request, the value sent, the engine's name for it and the value that it should get.
FIELDS = [
    ("max_tokens max_completion_tokens max_length max_new_tokens n_predict num_predict", 7, "max_tokens", 7),
    ("min_tokens min_length", 3, "min_tokens", 3),
    ("stop stop_sequence stopping_strings", "x", "stop_strings", ("x",)),
    ("banned_strings", "the sky", "banned_strings", ("the sky",)),
    ("banned_tokens custom_token_bans", "11, 12,,99999", "banned_tokens", (11, 12)),
    ("banned_tokens", [11, 11], "banned_tokens", (11,)),
    ("ban_eos_token ignore_eos", True, "banned_tokens", (2,)),
    ("allowed_tokens allowed_token_ids", "7,8", "allowed_tokens", (7, 8)),
    ("seed sampler_seed sampling_seed random_seed", 4, "seed", 4),
    ("repetition_penalty rep_pen repeat_penalty", 1.5, "repetition_penalty", 1.5),
    *[
        (
            "penalty_range repetition_range repetition_penalty_range rep_pen_range repeat_last_n",
            sent,
            "penalty_range",
            n,
        )
        for sent, n in ((64, 64), (0, 0), (-1, 0), (10**30, 0))
    ],
    ("repetition_decay", 9, "penalty_decay", 9),
    ("dry_range dry_penalty_last_n", 99, "dry_range", 99),
    ("dry_base", 0, "dry_base", 1.75),
    ("dry_allowed_length", 0, "dry_allowed_length", 2),
    *[
        ("dry_sequence_breakers", sent, "dry_sequence_breakers", ("\n", ":", "*"))
        for sent in (["\n", ":", "*"], '["\\n", ":", "*"]', '"\\n", ":", "*"', "\\n,:,*")
    ],
    ("typical typical_p", 0.5, "typical", 0.5),
    ("tfs tfs_z", 0.5, "tfs", 0.5),
    ("tfs_z", 2, "tfs", 1),
    ("top_n_sigma nsigma", 2, "top_n_sigma", 2),
    ("top_n_sigma", -1, "top_n_sigma", 0),
    ("min_temp dynatemp_low", 0.5, "min_temp", 0.5),
    ("max_temp dynatemp_high", 1.5, "max_temp", 1.5),
    ("dynatemp_range", 0.25, "min_temp", 0.75),
    ("temp_exponent dynatemp_exponent", 2, "temp_exponent", 2),
    *[("mirostat_mode mirostat", sent, "mirostat", on) for sent, on in ((2, True), (True, True), (0, False))],
    *[("adaptive_target", sent, "adaptive_target", on) for sent, on in ((0.4, 0.4), (-0.01, None), (1, None))],
    *[("loop_detect_window", sent, "loop_window", n) for sent, n in ((None, 800), (0, 0), (50, 50))],
    ("ignore_eos", True, "loop_window", 0),
    *[(name, True, name, True) for name in ("temperature_last", "token_healing")],
    *[(name, 3, name, 3) for name in ("top_k", "dry_base", "dry_allowed_length", "smoothing_curve", "mirostat_tau")],
    *[(name, 0.25, name, 0.25) for name in ("top_a", "skew", "smoothing_factor", "dry_multiplier", "mirostat_eta")],
    *[(name, 0.25, name, 0.25) for name in ("xtc_probability", "xtc_threshold", "adaptive_decay")],
]


def test_every_name_of_every_field_reaches_the_engine(server):
    for names, sent, field, expected in FIELDS:
        for name in names.split():
            assert value_of(server.sent(**{name: sent}), field) == expected, name


def test_sillytaverns_defaults_turn_on_only_what_they_say(server):
    body = json.loads((REQUESTS / "sillytavern-text-default.json").read_text())["body"]
    companions = {"dry_sequence_breakers": ("\n", ":", '"', "*"), "mirostat_tau": 5, "mirostat_eta": 0.1}
    expected = Sampling(top_p=0.95, min_p=0.01, repetition_penalty=1.1, temperature_last=True, **companions)
    assert server.sent(**body).sampling == expected


def test_constraints(server):
    def schema(value):
        return (Constraint("json_schema", json.dumps(value)),)

    wrapped = {"name": "answer", "strict": True, "schema": SCHEMA}
    cases = [
        *[({"json_schema": value}, schema(SCHEMA)) for value in (SCHEMA, wrapped, json.dumps(SCHEMA))],
        *[({"response_format": {"type": "json_schema", "json_schema": v}}, schema(SCHEMA)) for v in (SCHEMA, wrapped)],
        *[({"response_format": {"type": kind}}, schema({"type": "object"})) for kind in ("json", "json_object")],
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, schema(SCHEMA)),
        ({"response_format": {"type": "json"}, "json_schema": SCHEMA}, schema(SCHEMA)),
        ({"response_format": {"type": "text"}, "json_schema": {}, "grammar_string": " ", "regex_pattern": ""}, ()),
        ({"grammar_string": 'root ::= "a"'}, (Constraint("gbnf", 'root ::= "a"'),)),
        ({"grammar": 'start: "a"', "regex_pattern": "a"}, (Constraint("regex", "a"), Constraint("lark", 'start: "a"'))),
        ({"guided_choice": ["a", "é"]}, (Constraint("lark", 'start: "a" | "é"'),)),
    ]
    for body, expected in cases:
        assert server.sent(**body).constraints == expected, body


@pytest.mark.parametrize("stream", [False, True])
def test_p19_an_invalid_constraint_is_a_400_that_names_the_fault(server, engines, stream):
    def as_format(schema):
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    cases = [
        ("response_format", as_format({"type": "strng"}), "strng"),
        ("response_format", as_format({"type": "string", "pattern": "(["}), "(["),
        ("response_format", {"type": "json_schema"}, "no schema"),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "answer"}}, "must hold a JSON schema"),
        ("response_format", {"type": "yaml"}, "yaml"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", [1], "must hold a JSON schema"),
        ("regex_pattern", "([", "(["),
        ("grammar_string", "root ::= missing", "missing"),
        ("grammar_string", "start: missing", "missing"),
    ]
    for field, value, fault in cases:
        response = server.post(prompt="Hi", stream=stream, **{field: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, field), value
        assert fault in response.json()["error"]["message"]
    assert not engines.started[0].requests and server.sent().constraints == ()


def test_settings_that_cannot_hold_are_refused(server):
    for body in (
        {"min_tokens": 9, "max_tokens": 8},
        {"allowed_tokens": [9999]},
        {"allowed_tokens": [7], "banned_tokens": [7]},
        {"banned_tokens": list(range(384))},
        {"banned_tokens": [{}]},
        {"banned_strings": [1]},
        {"typical": 2},
    ):
        assert server.post(prompt="Hi", **body).json()["error"]["param"] == next(iter(body))
    response = server.post(prompt="Hi", stream=True, smoothing_factor=1, smoothing_curve=0.5)
    assert response.status_code == 400 and "smoothing_curve" in response.text


def test_echo_takes_only_a_limit_of_zero_literally(server):
    assert [server.sent(echo=True, max_tokens=limit).max_tokens for limit in (-1, 0, 2)] == [None, 0, 2]


def test_p46_long_lists_and_grammars_are_refused_without_a_stall(server):
    """The grammar took minutes to scan while each quote in it could start a string."""
    assert "banned_strings" in server.post(prompt="Hi", banned_strings=["x" * 1000] * 201).json()["detail"]
    for opening, filler in (('"', '\\"'), ("/", "\\/")):
        assert server.post(prompt="Hi", grammar_string=f"start: {opening}{filler * 100_000}").status_code == 400


def test_omitted_values_come_from_the_preset_and_then_the_model(engines):
    suggested = {"temperature": 0.6, "top_p": 0.5, "top_k": 20, "min_p": 7, "max_length": 20, "eos_token_id": 2}
    replace_file(Path("models/a/generation_config.json"), json.dumps(suggested))
    with hosting(engines, override_preset="safe_defaults") as server:
        error = server.post(prompt="Hi").json()["error"]
        assert error["param"] == "min_p" and "generation_config.json" in error["message"]
        request = server.sent(temperature=1, top_p=None, min_p=0)
        assert (request.sampling, request.max_tokens) == (Sampling(temperature=1, top_p=0.9, top_k=20), None)
        server.http.post("/v1/sampling/override/unload")
        assert server.sent(min_p=0).sampling == Sampling(temperature=0.6, top_p=0.5, top_k=20)


PRESET = """
temperature: {override: 0, force: true}
token_healing: {override: false, force: true}
rep_pen: {override: "1.25", force: false}
stop: {override: [END], additive: true}
logit_bias: {override: {7: 1, 8: 1}, additive: true}
add_bos_token:
  override:
cfg_scale: {override: 1}
generate_window: {override: 512}
regex_pattern: {override: ""}
"""


def test_a_preset_fills_forces_and_adds(server):
    Path("sampler_overrides").mkdir()
    Path("sampler_overrides/mine.yml").write_text(PRESET, encoding="utf-16")
    assert server.http.post("/v1/sampling/override/switch", json={"preset": "mine"}).status_code == 200
    request = server.sent(temperature=2, token_healing=True, stop="x", logit_bias={"8": 2}, repeat_penalty=2)
    assert request.sampling == Sampling(temperature=0, repetition_penalty=2, logit_bias=((7, 1), (8, 2)))
    assert (request.stop_strings, request.token_healing) == (("END", "x"), False)
    for _ in range(2):
        assert (server.sent().stop_strings, server.sent().sampling.repetition_penalty) == (("END",), 1.25)

    bad = [{"top_p": {"override": 2}}, {"top_p": 0.5}, {"top_p": {"overide": 0.5}}]
    bad += [{"temprature": {"override": 0}}, {"num_beams": {"override": 4}}, {"regex_pattern": {"override": "a"}}]
    for body in ({}, {"preset": "absent"}, {"preset": "../api_tokens"}, *({"overrides": one} for one in bad)):
        assert server.http.post("/v1/sampling/override/switch", json=body).status_code == 400
    listed = server.http.get("/v1/sampling/overrides").json()
    assert (listed["selected_preset"], listed["presets"]) == ("mine", ["mine"])
    assert listed["overrides"]["temperature"] == {"override": 0, "force": True}


def test_a_presets_minimum_yields_to_the_requests_maximum(server):
    server.http.post("/v1/sampling/override/switch", json={"overrides": {"min_tokens": {"override": 20}}})
    assert [server.sent(max_tokens=limit).min_tokens for limit in (8, 30, None)] == [8, 20, 20]


def test_a_configured_preset_that_is_absent_or_damaged_is_refused(engines):
    with pytest.raises(KodkodError, match="no sampler preset 'mine'"), embedded(override_preset="mine"):
        pass
    Path("sampler_overrides").mkdir()
    Path("sampler_overrides/mine.yml").write_text("top_p: {override: high}")
    with pytest.raises(KodkodError, match=r"mine\.yml: top_p"), embedded(override_preset="mine"):
        pass
