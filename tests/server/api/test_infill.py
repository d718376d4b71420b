"""Filling in the middle, through `suffix` and llama.cpp's `/infill`, on the real engine."""

import itertools

import pytest

from tests.server.captures import captures, keyed, replay, without_key  # isort: split

from kodkod.server.api.infill.lines import LineLimits
from tests import tiny
from tests.granite import granite  # noqa: F401
from tests.server.reciting import Reciter
from tests.server.running import events, serving
from tests.text.vocabularies import QWEN_INFILL, renamed

CAPTURES = captures("infill")
ROUTES = {"/infill": {"input_prefix": "1", "input_suffix": "2"}, "/v1/completions": {"prompt": "1", "suffix": "2"}}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = renamed(tmp_path_factory.mktemp("model"), QWEN_INFILL)
    with keyed(folder) as server:
        yield Reciter(server, folder)


def infill(reciter, reply, **fields):
    """The reply, which must be the same whole and streamed."""
    reciter.load(None, reply)
    whole = reciter.server.http.post("/infill", json=ROUTES["/infill"] | fields)
    assert whole.status_code == 200, whole.text
    streamed = reciter.server.http.post("/infill", json=ROUTES["/infill"] | fields | {"stream": True})
    *pieces, last = events(streamed)
    assert all(piece.keys() == {"content", "stop"} and piece["stop"] is False for piece in pieces)
    reply = whole.json()
    assert "".join(piece["content"] for piece in [*pieces, last]) == reply["content"]
    assert (last["stop"], last["stop_type"], last.keys()) == (True, reply["stop_type"], reply.keys())
    return reply


def test_the_captures_are_all_replayed():
    assert CAPTURES.keys() == {"infill-llama-vim", "infill-llama-vim-warm-up", "infill-openai-suffix"}


def test_the_openai_clients_suffix(reciter):
    types = pytest.importorskip("openai.types")
    reciter.load(None, "a + b<|fim_pad|>more")
    reply = types.Completion.model_validate(replay(reciter.server, CAPTURES["infill-openai-suffix"]).json())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")
    assert (
        reciter.prompt == "<|fim_prefix|>def add(a, b):\n    return <|fim_suffix|>\n\nprint(add(1, 2))\n<|fim_middle|>"
    )


def test_llama_vim_warms_the_cache_and_then_gets_its_fields(reciter):
    reciter.load(None, "urn a + b\n\nprint(3)")
    extra = [{"filename": "long.py", "text": "1" * 200}]
    warm_up, asking = (CAPTURES[name] for name in ("infill-llama-vim-warm-up", "infill-llama-vim"))
    assert replay(reciter.server, warm_up).json()["tokens_predicted"] == 0
    response = replay(reciter.server, asking)
    assert '"content":"urn a + b' in response.text and list(response.json()) == asking["body"]["response_fields"]
    assert reciter.prompt == (
        "<|repo_name|>project\n<|file_sep|>maths.py\ndef double(x):\n    return 2 * x\n<|file_sep|>untitled\n"
        "<|fim_prefix|>def add(a, b):\n    ret<|fim_suffix|>\n\nprint(add(1, 2))\n<|fim_middle|>"
    )
    warmed = reciter.server.http.post("/infill", json=warm_up["body"] | {"input_extra": extra}).json()
    assert (warmed["content"], warmed["tokens_cached"]) == ("", 0)
    reply = reciter.server.http.post("/infill", json=asking["body"] | {"input_extra": extra, "t_max_predict_ms": 0})
    assert (reply.json()["content"], reply.json()["tokens_cached"]) == ("urn a + b\n", 192)
    assert reply.json()["timings/prompt_n"] == len(reciter.requests[-1].prompt) - 192


def test_both_ways_in_make_one_prompt_and_an_empty_suffix_makes_none(reciter):
    reciter.load(None, "x")
    for path, body in ROUTES.items():
        assert reciter.server.http.post(path, json=body).status_code == 200
    reciter.server.complete(prompt=reciter.tokenizer.encode("1"), suffix="2")
    assert len({request.prompt for request in reciter.requests}) == 1
    reciter.server.complete(prompt="1", suffix="")
    assert reciter.prompt == "1"


@pytest.mark.parametrize(
    ("said", "fields", "content", "stop_type"),
    [
        *((f"1{token}2", {}, "1", "eos") for token in QWEN_INFILL),
        ("123", {"n_predict": 2}, "12", "limit"),
        ("123", {"n_predict": -1, "stop": ["3"]}, "12", "word"),
        ("1\n    2\n\n     3\n  4", {"n_indent": 4}, "1\n    2\n\n     3\n", "limit"),
        ("1\n\t2\n  ", {"n_indent": 1}, "1\n\t2\n  ", "eos"),
        ("1\n2", {}, "1\n2", "eos"),
    ],
)
def test_how_the_middle_ends(reciter, said, fields, content, stop_type):
    reply = infill(reciter, said, **fields)
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == (content, stop_type, False)
    assert reply["tokens_evaluated"] == 5 and not reciter._engine.busy


def test_a_reply_that_its_indent_ends_counts_as_finished(reciter):
    def cancelled():
        return reciter.server.services.metrics.registry.get_sample_value(
            "kodkod_generations_total", {"outcome": "cancelled"}
        )

    infill(reciter, "1\n2", n_indent=1)
    assert cancelled() == 0


def test_time_counts_only_after_the_first_line_break():
    def stops(*pieces):
        limits = LineLimits(0, 2.5, itertools.count().__next__)
        return [limits.read(piece) == piece and limits.stopped for piece in pieces]

    assert stops("a", "b", "c", "d", "e\n") == [False, False, False, False, True]
    assert stops("a\n", "b", "c", "d") == [False, False, False, True]


def test_the_time_limit_reaches_the_reply(reciter):
    reply = infill(reciter, "123\n456", t_max_predict_ms=1e-9)
    assert (reply["content"], reply["stop_type"]) == ("123\n", "limit")


def test_infill_cuts_what_completions_refuse(reciter):
    prefix, suffix = "1" * 9000 + "2", "3" + "4" * 9000
    reciter.load(None, "5")
    response = reciter.server.post(prompt=prefix, suffix=suffix, stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    reciter.server.complete(prompt=prefix, suffix=suffix, truncate_prompt_tokens=7)
    assert reciter.prompt == "<|fim_prefix|>112<|fim_suffix|>3<|fim_middle|>"
    body = {"input_prefix": prefix, "input_suffix": suffix, "n_predict": 4000, "response_fields": ["truncated", "no"]}
    assert reciter.server.http.post("/infill", json=body).json() == {"truncated": True}
    assert len(reciter.requests[-1].prompt) == 8192 - 4000 and "12<|fim_suffix|>34" in reciter.prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"echo": True}),
        ("/v1/completions", {"token_healing": True}),
        ("/v1/completions", {"suffix": ["a"]}),
        ("/v1/completions", {"prompt": [10**6]}),
        ("/infill", {"input_extra": "a"}),
        ("/infill", {"input_prefix": 1}),
        ("/infill", {"n": 2}),
        ("/infill", {"logprobs": 2}),
    ],
)
def test_bad_input_is_refused_before_a_stream_opens(reciter, path, fields):
    reciter.load(None)
    response = reciter.server.http.post(path, json=ROUTES[path] | fields | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)


def test_it_needs_a_key_and_a_model_with_the_tokens(tmp_path):
    with keyed(tmp_path) as server:
        Reciter(server, tiny.TOKENIZER).load(None)
        for path, body in ROUTES.items():
            assert without_key(server, "POST", path, json=body).status_code == 401
            response = server.http.post(path, json=body)
            assert response.status_code == 400 and "cannot fill in the middle" in response.text


@pytest.mark.slow
def test_granite_fills_in_a_function(granite):  # noqa: F811
    with serving(granite, "--max-seq-len", "1024") as server:
        body = CAPTURES["infill-llama-vim"]["body"] | {"temperature": 0, "t_max_predict_ms": 0}
        assert server.http.post("/infill", json=body | {"prompt": "    return"}).json()["content"].strip() == "a + b"
        reply = server.complete(
            prompt="def add(a, b):\n    return", suffix="\n\nprint(add(1, 2))\n", temperature=0, max_tokens=3
        )
        assert reply["choices"][0]["text"] == " a + b"
