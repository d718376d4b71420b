"""KoboldAI's routes, on the real engine where the text matters, and on a scripted one where its timing does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.server.captures import OTHER_KEY, bearer, captures, keyed, replay, without_key  # isort: split

from kodkod.protocol.types import Failed, Output
from kodkod.server.hosting.served import ServedModel
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.server.embedded import ScriptedEngine, embedded
from tests.server.reciting import Reciter
from tests.server.running import events, wait_for
from tests.text.vocabularies import BOS, sentencepiece

CAPTURES = captures("kobold")
WHOLE, STREAM, CHECK = "/api/v1/generate", "/api/extra/generate/stream", "/api/extra/generate/check"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    with keyed(tmp_path_factory.mktemp("keys")) as server:
        yield Reciter(server, tiny.TOKENIZER)


@pytest.fixture
def server(reciter):
    reciter.load(None)
    return reciter.server


def folded(response):
    """A stream as a result. Only its last event has a reason."""
    assert all(frame.startswith("event: message\ndata: {") for frame in response.text.split("\n\n")[:-1])
    *pieces, last = events(response)
    assert all(piece["finish_reason"] is None for piece in pieces)
    return {"text": "".join(piece["token"] for piece in [*pieces, last]), "finish_reason": last["finish_reason"]}


def generate(reciter, said, **fields):
    """The text and the reason, which must be the same whole and streamed."""
    reciter.load(None, said)
    whole, streamed = (reciter.server.http.post(path, json={"prompt": "1"} | fields) for path in (WHOLE, STREAM))
    assert whole.status_code == 200, whole.text
    assert whole.json() == {"results": [folded(streamed)]}
    return tuple(folded(streamed).values())


def test_the_captures(reciter):
    reciter.load(None, " Yes.\nVisitor: Oh")
    replies = {name: replay(reciter.server, capture) for name, capture in CAPTURES.items()}
    result = {"text": " Yes.", "finish_reason": "stop"}
    assert replies.pop("kobold-sillytavern-generate").json() == {"results": [result]}
    assert replies.pop("kobold-sillytavern-abort").json() == {"success": False}
    assert folded(replies.pop("kobold-lite-stream")) == result and not replies
    lite, tavern = reciter.requests
    sent = CAPTURES["kobold-lite-stream"]["body"]
    assert reciter.tokenizer.decode(lite.prompt) == sent["memory"] + sent["prompt"]
    assert (lite.max_tokens, lite.sampling.repetition_penalty, lite.sampling.penalty_range) == (200, 1.07, 360)
    assert (tavern.max_tokens, tavern.sampling.temperature, tavern.sampling.penalty_range) == (80, 0.7, 0)


def test_a_request_is_that_of_a_completion(reciter):
    ours = {"rep_pen": 1.2, "typical": 0.9, "mirostat": 2, "sampler_seed": 7, "max_length": 5, "stop_sequence": ["x"]}
    ours |= {"temperature": 1, "dynatemp_range": 0.25, "use_default_badwordsids": True, "render_special": True}
    theirs = {"repetition_penalty": 1.2, "typical_p": 0.9, "mirostat_mode": 2, "seed": 7, "max_tokens": 5, "stop": "x"}
    theirs |= {"min_temp": 0.75, "max_temp": 1.25, "ban_eos_token": True}
    generate(reciter, "12345", memory="The ", prompt="end", **ours)
    reciter.server.complete(prompt="The end", **theirs)
    assert replace(reciter.requests[0], id=0) == replace(reciter.requests[-1], id=0)


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        ("123", {"max_length": 2}, ("12", "length")),
        ("123", {"stop_sequence": ["2"]}, ("1", "stop")),
        ("123", {"stop_sequence": ["2"], "trim_stop": False}, ("12", "stop")),
        ("1\n2", {"singleline": True}, ("1", "stop")),
        ("123", {"grammar": 'root ::= "7"'}, ("7", "stop")),
        ("123", {"banned_tokens": ["2"]}, ("1", "stop")),
        ("1<|im_start|>2", {}, ("12", "stop")),
        ("1<|im_start|>2", {"render_special": True}, ("1<|im_start|>2", "stop")),
        ("1<|im_end|>2", {"bypass_eos": True, "max_length": 3}, ("12", "length")),
        ("123", {"max_context_length": 3, "max_length": 50, "logprobs": True}, ("12", "length")),
    ],
)
def test_fields_shape_the_reply(reciter, said, fields, expected):
    assert generate(reciter, said, **fields) == expected


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"max_context_length": 12, "max_length": 2}, "0012345678"),
        ({"max_context_length": 12, "max_length": 3}, "002345678"),
        ({"max_context_length": 12, "max_length": 9}, "008"),
        ({"max_context_length": 12, "max_length": 10}, "0012345678"),  # no cut would do, so the reply is shortened
        ({"max_context_length": 11}, "0012345678"),
        ({"max_context_length": 8}, "005678"),
        ({"max_context_length": 10**6, "max_length": 8188}, "0078"),
        ({"max_length": 8188, "prompt": "1" * 10**5 + "2"}, "0012"),
    ],
)
def test_the_prompts_start_is_cut_and_never_the_memory(reciter, fields, prompt):
    """Each digit is a token, and the model's context has 8192."""
    generate(reciter, "", **{"memory": "00", "prompt": "12345678"} | fields)
    assert reciter.prompt == prompt


def test_only_the_end_of_a_long_story_is_encoded(reciter, monkeypatch):
    story, lengths, encode = "Once upon a time. " * 50_000 + "The end", [], reciter.tokenizer.encode

    def counted(text, *arguments, **options):
        lengths.append(len(text))
        return encode(text, *arguments, **options)

    reciter.load(None)
    monkeypatch.setattr(reciter.tokenizer, "encode", counted)
    body = {"prompt": story, "max_context_length": 64, "max_length": 4}
    assert reciter.server.http.post("/api/v1/generate", json=body).status_code == 200
    assert list(reciter.requests[-1].prompt) == encode(story[-1807:])[-60:] and sum(lengths) < len(story) / 4


def test_a_cut_keeps_the_bos_token(server, tmp_path):
    tokenizer, engine = Tokenizer(sentencepiece(tmp_path)), ScriptedEngine()
    server.host.model = ServedModel("bos", tokenizer, None, engine, 0)
    server.http.post(WHOLE, json={"prompt": "acdefg", "max_context_length": 5, "max_length": 2})
    assert engine.requests[0].prompt == (BOS, *map(tokenizer.token_id, "fg"))
    counts = [server.http.post("/api/extra/tokencount", json={"prompt": "blue", "special": on}) for on in (True, False)]
    blue = tokenizer.token_id("▁blue")
    assert [count.json() for count in counts] == [{"value": 2, "ids": [BOS, blue]}, {"value": 1, "ids": [blue]}]


def test_several_results(reciter):
    reciter.load(None, "2")
    results = reciter.server.http.post("/api/latest/generate", json={"prompt": "1", "n": 2, "stream": True}).json()
    assert results == {"results": [{"text": "2", "finish_reason": "stop"}] * 2}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "prompt: Field required"),
        ({"prompt": ["a"]}, "prompt:"),
        ({"prompt": ""}, "The prompt is empty"),
        ({"prompt": "a", "top_p": 2}, "top_p:"),
        ({"prompt": "a", "mirostat": 1}, "Only Mirostat 2"),
        ({"prompt": "a", "n": 2}, "A stream holds one reply"),
        ({"prompt": "a", "images": ["AAAA"]}, "Only text"),
        ({"prompt": "a", "grammar": "root ::= missing"}, "missing"),
        ({"prompt": "1", "memory": "1" * 20, "max_context_length": 16, "max_length": 4}, "Shorten the memory"),
        ([], "must be a JSON object"),
    ],
)
def test_bad_input_is_refused_in_kobolds_shape_before_the_stream_opens(server, body, words):
    response = server.http.post(STREAM, json=body)
    assert response.status_code == 400 and words in response.json()["detail"]["msg"]
    assert response.json()["error"]["message"] == response.json()["detail"]["msg"]


def test_what_is_told_with_a_key_and_without(server):
    told = {
        "/api/v1/info/version": {"result": "1.2.5"},
        "/api/extra/version": {"result": "KoboldCpp", "version": "1.74", "protected": True},
        "/api/latest/config/soft_prompt": {"value": ""},
        "/api/v1/config/soft_prompts_list": {"values": []},
    }
    for path, reply in told.items():
        assert without_key(server, "GET", path).json() == server.http.get(path).json() == reply
    for path in (
        "/api/v1/config/max_length",
        "/api/v1/config/max_context_length",
        "/api/extra/true_max_context_length",
    ):
        assert server.http.get(path).json() == {"value": 8192}
        assert "No API key" in without_key(server, "GET", path).json()["detail"]["msg"]
    assert server.http.get("/api/v1/model").json() == {"result": "kodkod/scripted"}
    for hidden in (without_key(server, "GET", "/api/v1/model"), server.http.get("/api/v1/model", headers=bearer("x"))):
        assert hidden.json() == {"result": "kodkod/protected-model"}
    assert "koboldai" in server.http.get("/.well-known/serviceinfo").json()["api"]


def test_without_authentication_nothing_is_hidden():
    with embedded() as server:
        assert server.http.get("/api/extra/version").json()["protected"] is False
        assert "still loading" in server.http.get("/api/v1/model").json()["detail"]["msg"]


def endless(server, *texts):
    """Serves a model that says `texts` and then nothing, for ever. Returns its engine, which notes what it drops."""

    async def script(request):
        try:
            for text in texts:
                yield Output(request.id, text, (5,), ())
            await asyncio.Event().wait()
        finally:
            engine.dropped.append(request.id)

    engine = ScriptedEngine(script)
    engine.dropped, server.host.model = [], replace(server.host.model, engine=engine)
    return engine


@pytest.mark.parametrize("path", [WHOLE, STREAM])
@pytest.mark.parametrize("texts", [("Once", " upon"), ()], ids=["writing", "reading"])
def test_only_its_own_key_can_read_or_abort_a_generation(server, path, texts):
    engine, http, named, text = endless(server, *texts), server.http, {"genkey": "KCPP1"}, "".join(texts)
    so_far, nothing = {"results": [{"text": text}]}, {"results": [{"text": ""}]}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(http.post, path, json={"prompt": "1"} | named)
        try:
            wait_for(lambda: engine.requests and http.post(CHECK, json=named).json() == so_far)
            assert http.get(CHECK, params=named).json() == http.request("GET", CHECK, json=named).json() == so_far
            assert http.post(CHECK, json=named, headers=bearer(OTHER_KEY)).json() == nothing
            assert http.get(CHECK).json() == http.post(CHECK, json={"genkey": "KCPP2"}).json() == nothing
            for options in ({"json": named}, {"params": named}):
                for route in (CHECK, "/api/extra/abort"):
                    assert without_key(server, "POST", route, **options).status_code == 401
            for options in ({"json": named, "headers": bearer(OTHER_KEY)}, {"json": {}}, {}):
                assert http.post("/api/extra/abort", **options).json() == {"success": False}
            assert not reply.done() and not engine.dropped
        finally:
            assert http.post("/api/extra/abort", json=named).json() == {"success": True}
        result = folded(reply.result()) if path == STREAM else reply.result().json()["results"][0]
    assert result == {"text": text, "finish_reason": "stop"}
    wait_for(lambda: engine.dropped and not http.post("/api/extra/abort", json=named).json()["success"])
    assert http.post(CHECK, json=named).json() == nothing


def test_a_generation_without_a_genkey_ends_only_when_its_client_leaves(server):
    engine = endless(server, "Once")
    with server.http.stream("POST", STREAM, json={"prompt": "1"}) as response:
        pieces = events(response)
        assert next(pieces) == {"token": "Once", "finish_reason": None}
        assert server.http.post("/api/extra/abort", json={"genkey": ""}).json() == {"success": False}
        assert server.http.post(CHECK, json={}).json() == {"results": [{"text": ""}]} and not engine.dropped
    wait_for(lambda: engine.dropped)


def test_a_fault_ends_the_stream_with_its_message(server):
    async def script(request):
        yield Failed(request.id, "It broke.")

    server.host.model = replace(server.host.model, engine=ScriptedEngine(script))
    (event,) = events(server.http.post(STREAM, json={"prompt": "1"}))
    assert event["detail"] == {"msg": "It broke.", "type": "service_unavailable"}
