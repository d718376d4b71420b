"""The limits on a request: what is at one passes, and what is past it is refused before the engine hears of it."""

import json
import re
import select
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from tests.server.guards.clients import HANG, HELLO, chunk, hosting, opened, refusal, reply_on
from tests.server.running import ROOT, wait_for  # isort: split

from kodkod.protocol import limits
from kodkod.text.tokenizer import Tokenizer


def padded(size):
    return b'{"prompt": "Hi"}'.ljust(size)


def error_on(link):
    reply = reply_on(link)
    return reply.status, json.load(reply)["error"]["code"]


def test_a_body_may_be_as_large_as_the_setting_whether_or_not_it_is_chunked(engines):
    with hosting(max_body_mb=1) as server:
        for frame in (bytes, lambda data: iter([data[:99], data[99:]])):
            assert server.http.post("/v1/completions", content=frame(padded(2**20))).is_success
            error = refusal(server.http.post("/v1/completions", content=frame(padded(2**20 + 1))), 413)
            assert error["code"] == "body_too_large" and "max_body_mb" in error["message"]
        for route in ("/v1/chat/completions", "/v1/embeddings", "/v1/token/encode", "/v1/model/load", "/v1/download"):
            with opened(server, f"Content-Length: {10**15}", "Expect: 100-continue", route=route) as link:
                assert link.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_ends_is_cut_off(engines):
    with hosting(max_body_mb=1) as server, opened(server, "Transfer-Encoding: chunked") as link:
        with pytest.raises(ConnectionError):
            for _ in range(4096):
                link.sendall(chunk(b" " * 2**16))
        assert link.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("drip", [b"", b" "], ids=["silent", "trickling"])
def test_a_body_that_stalls_or_trickles_gets_408(engines, monkeypatch, drip):
    monkeypatch.setattr(limits, "BODY_PATIENCE", 0.2)
    with hosting() as server, opened(server, "Content-Length: 1000000") as link:
        for _ in range(50 * HANG):
            if select.select([link], [], [], 0.02)[0]:
                break
            with suppress(ConnectionError):
                link.sendall(drip)
        assert error_on(link) == (408, "body_timeout")


def test_open_large_bodies_keep_out_large_ones_only(engines, monkeypatch):
    monkeypatch.setattr(limits, "BODIES_HELD", 1)
    with hosting(max_body_mb=2) as server:

        def status(size):
            return server.http.post("/v1/completions", content=padded(size)).status_code

        with ExitStack() as held:
            for _ in range(2):
                held.enter_context(opened(server, f"Content-Length: {2**21}")).sendall(bytes(2**20))
            wait_for(lambda: status(2**20 + 1) == 429, HANG)
            assert status(2**20) == 200
        wait_for(lambda: status(2**21) == 200, HANG)


def test_depth_values_and_fields(engines):
    def post(extra):
        return server.http.post("/v1/completions", content=f'{{"prompt": "Hi", {extra}}}')

    def nested(depth):
        return '"metadata": ' + "[" * (depth - 1) + "0" + "]" * (depth - 1)

    with hosting() as server:
        assert post(nested(limits.JSON_DEPTH)).is_success
        for depth in (limits.JSON_DEPTH + 1, 100_000):
            assert f"more than {limits.JSON_DEPTH} deep" in refusal(post(nested(depth)))["message"]
        assert "values" in refusal(post(f'"metadata": [{"[]," * 2**21}0]'), 413)["message"]
        assert post(",".join(f'"{n}": 0' for n in range(1023))).is_success
        assert "fields" in refusal(post(",".join(f'"{n}": 0' for n in range(1024))))["message"]


def tools(count):
    return [{"function": {"name": f"f{n}"}} for n in range(count)]


SIZED = {
    "n": (128, lambda n: {"n": n}),
    "logprobs": (100, lambda n: {"logprobs": n}),
    "stop": (16_384, lambda n: {"stop": ["x"] * n}),
    "stop has": (200_000, lambda n: {"stop": "x" * n}),
    "banned_strings has": (200_000, lambda n: {"banned_strings": ["x" * 10] * 19_999 + ["x" * (n - 199_990)]}),
    "dry_sequence_breakers": (256, lambda n: {"dry_multiplier": 1, "dry_sequence_breakers": ["x"] * n}),
    "breakers may hold": (128, lambda n: {"dry_multiplier": 1, "dry_sequence_breakers": ["x" * n]}),
    "tools": (2048, lambda n: {"messages": HELLO, "tools": tools(n), "tool_choice": "none"}),
    "functions": (2048, lambda n: {"messages": HELLO, "functions": tools(n), "function_call": "none"}),
    "reasoning_budget_message": (8192, lambda n: {"messages": HELLO, "reasoning_budget_message": "x" * n}),
}
LARGE = {
    "prompt": (2048, lambda n: {"prompt": [[5]] * n}),
    "banned_strings": (200_000, lambda n: {"banned_strings": [""] * n}),
    "logit_bias": (65_536, lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "banned_tokens": (524_288, lambda n: {"banned_tokens": [7] * n}),
    "allowed_tokens": (524_288, lambda n: {"allowed_tokens": ",".join("7" * n)}),
    "grammar": (500_000, lambda n: {"grammar": 'start: "a"'.ljust(n)}),
}


@pytest.mark.parametrize("table", [SIZED, pytest.param(LARGE, marks=pytest.mark.slow)], ids=["quick", "large"])
def test_each_field_passes_at_its_limit_and_is_refused_past_it(engines, table):
    with hosting() as server:
        for name, (limit, fields) in table.items():
            assert server.post(**{"prompt": "Hi"} | fields(limit)).is_success, name
            engines.started[0].requests.clear()
            message = refusal(server.post(**{"prompt": "Hi", "stream": True} | fields(limit + 1)))["message"]
            assert name in message.lower() and str(limit) in message and not engines.started[0].requests


@pytest.mark.slow
def test_texts_and_messages_are_counted(engines):
    text, messages = "x" * (limits.TEXT_LENGTH + 1), [{}] * (limits.MESSAGES + 1)
    with hosting() as server:
        for route, body, limit in (
            ("chat/completions", {"messages": messages}, limits.MESSAGES),
            ("token/encode", {"text": messages}, limits.MESSAGES),
            ("token/encode", {"text": text}, limits.TEXT_LENGTH),
            ("embeddings", {"input": text}, limits.TEXT_LENGTH),
            ("embeddings", {"input": ["x"] * 2049}, 2048),
        ):
            assert str(limit) in refusal(server.http.post(f"/v1/{route}", json=body))["message"]


def test_products_of_fields_are_bounded(engines, monkeypatch):
    for name, limit in (("PROMPT_TOKENS", 100), ("COPIED_ITEMS", 1000), ("PROMPT_LOGPROBS", 110), ("TEXT_LENGTH", 5)):
        monkeypatch.setattr(limits, name, limit)
    ten = [5] * 10
    with hosting() as server:
        for param, fits, too_much in (
            ("prompt", {"prompt": [ten] * 10}, {"prompt": [*[ten] * 10, [5]]}),
            ("n", {"prompt": ten, "n": 100}, {"stop": "x"}),
            ("n", {"prompt": ten, "n": 50, "banned_tokens": list(range(10))}, {"logit_bias": {5: 1}}),
            ("n", {"messages": HELLO}, {"n": 128}),
            ("logprobs", {"prompt": ten, "echo": True, "logprobs": 10}, {"logprobs": 11}),
        ):
            assert server.post(**fits).is_success
            assert refusal(server.post(**fits | too_much))["param"] == param
        assert refusal(server.http.post("/v1/token/decode", json={"tokens": [50] * 21}))["param"] == "tokens"


def test_a_huge_prompt_is_refused_after_its_start_is_tokenized(engines, monkeypatch):
    read, encode, text = [], Tokenizer.encode, "a red fox won. " * 150_000

    def counted(self, text, **options):
        read.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    with hosting() as server:
        for body in ({"prompt": text}, {"prompt": [text[:30_000]] * 75}, {"messages": [{"content": text}]}):
            read.clear()
            assert refusal(server.post(**body))["code"] == "context_length_exceeded"
            assert 0 < sum(read) < len(text) / 30


def test_a_long_prompt_of_long_tokens_still_fits(engines):
    with hosting() as server:
        engine = engines.started[0]
        for length, fits in ((4001, True), (4000, False)):
            engine.info = replace(engine.info, max_seq_len=length)
            assert server.post(prompt="<|endoftext|>" * 4000).is_success == fits
    assert [len(request.prompt) for request in engine.requests] == [4000]


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/reference/limits.md").read_text().partition("\n## Growth")[0]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", page)}
    stated |= {int(number) * 2**20 for number in re.findall(r"(\d+) MB", page)}
    assert not [name for name, value in vars(limits).items() if name.isupper() and value not in stated]
