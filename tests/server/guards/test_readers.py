"""Clients that read slowly or not at all, replies that are too large, and a full queue."""

import asyncio
import json
import select
from http.client import IncompleteRead

import pytest

from tests.server.guards.clients import HANG, hosting, refusal, reply_on, unread
from tests.server.running import events, wait_for  # isort: split

from kodkod.protocol import limits
from kodkod.protocol.types import Finished, Output, TokenLogprob

BLOCK = 2**18
BLOCKS = 48  # more than the kernel buffers of a connection


class Writer:
    """A script that writes numbered blocks, without end if `count` is None, and notes when it is closed."""

    def __init__(self, engines, count):
        self.count, self.written, self.closed = count, 0, False
        engines.started[0].generate = self.generate

    async def generate(self, requests):
        (request,) = requests
        try:
            while self.written != self.count:
                self.written += 1
                yield Output(request.id, f"{self.written:<{BLOCK}}", (5,), ())
            yield Finished(request.id, "stop", self.count, 0)
        finally:
            self.closed = True


def streamed(link):
    """The numbers of the blocks, and the last event."""
    *chunks, last = (line.removeprefix("data: ") for line in reply_on(link).read().decode().split("\n\n") if line)
    texts = [json.loads(chunk)["choices"][0]["text"] for chunk in chunks]
    return [int(text) for text in texts if text], last


def test_a_silent_reader_holds_up_no_swap_and_still_gets_its_whole_stream(engines, monkeypatch):
    monkeypatch.setattr(limits, "SEND_PATIENCE", 10 * HANG)
    with hosting(inline_model_loading=True, max_queued_requests=1) as server:
        writer = Writer(engines, BLOCKS)
        with unread(server, prompt="Hi", stream=True) as link:
            wait_for(lambda: writer.closed, HANG)
            wait_for(lambda: server.post(prompt="Hi", model="b").is_success, HANG)
            assert engines.names == ["a", "b"]
            assert streamed(link) == (list(range(1, BLOCKS + 1)), "[DONE]")


@pytest.mark.parametrize(("limit", "code"), [("STREAM_BACKLOG", "reader_too_slow"), ("REPLIES_HELD", "server_busy")])
def test_a_reader_that_falls_far_behind_gets_the_start_and_then_an_error(engines, monkeypatch, limit, code):
    monkeypatch.setattr(limits, limit, 2 * limits.MB)
    with hosting() as server:
        writer = Writer(engines, None)
        with unread(server, prompt="Hi", stream=True) as link:
            wait_for(lambda: writer.closed, HANG)
            numbers, last = streamed(link)
    assert numbers == list(range(1, len(numbers) + 1)) and json.loads(last)["error"]["code"] == code
    assert writer.written - len(numbers) <= 2 * limits.MB // BLOCK + 2


def test_a_quick_reader_may_read_more_than_the_backlog(engines, monkeypatch):
    async def script(request):
        for _ in range(20):
            yield Output(request.id, "x" * BLOCK, (5,), ())
            await read.get()
        yield Finished(request.id, "stop", 20, 0)

    monkeypatch.setattr(limits, "STREAM_BACKLOG", BLOCK)
    read = asyncio.Queue()
    with hosting() as server:
        engines.started[0]._script = script
        with server.open_stream(prompt="Hi") as response:
            seen = [(server.call(read.put(None)), event)[1] for event in events(response)]
    assert len(seen) == 22 and seen[-1] == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reader_that_stays_silent_is_dropped_and_can_tell(engines, monkeypatch, caplog, stream):
    monkeypatch.setattr(limits, "SEND_PATIENCE", 0.1)
    with hosting() as server:
        Writer(engines, BLOCKS)
        with unread(server, prompt="Hi", stream=stream) as link:
            wait_for(lambda: "read nothing" in caplog.text, HANG)
            with pytest.raises(IncompleteRead):
                reply_on(link).read()


def test_unread_whole_replies_keep_out_large_ones_only(engines, monkeypatch):
    monkeypatch.setattr(limits, "REPLIES_HELD", BLOCKS * BLOCK)
    with hosting() as server:

        def ask(count):
            Writer(engines, count)
            return server.post(prompt="Hi")

        Writer(engines, BLOCKS)
        with unread(server, prompt="Hi") as link:
            assert select.select([link], [], [], HANG)[0]
            assert refusal(ask(8), 429)["code"] == "server_busy"
            assert len(ask(1).json()["choices"][0]["text"]) == BLOCK
            assert len(json.load(reply_on(link))["choices"][0]["text"]) == BLOCKS * BLOCK
        wait_for(lambda: ask(8).is_success, HANG)


def test_a_whole_reply_that_grows_too_large_is_an_error_and_is_cancelled(engines, monkeypatch):
    made = []

    async def script(request):
        while True:
            made.append(None)
            yield Output(request.id, "x", (5,), (TokenLogprob(5, -1.0, tuple((n, -2.0) for n in range(100))),))

    monkeypatch.setattr(limits, "WHOLE_REPLY", 100_000)
    with hosting() as server:
        engines.started[0]._script = script
        error = refusal(server.post(prompt="Hi", logprobs=100))
    assert error["code"] == "reply_too_large" and "Stream it" in error["message"]
    assert len(made) <= 100_000 // (100 * len('"a":-2.0'))


def test_the_queue_counts_choices_and_every_way_out_frees_them(engines):
    with hosting(max_queued_requests=4) as server:
        engine = engines.started[0]

        def is_free():
            return server.post(prompt="Hi").is_success

        assert len(server.complete(prompt=["a", "b", "c"], n=3)["choices"]) == 9
        for _ in range(3):
            assert server.post(prompt="Hi" * 9000, n=4).status_code == 400
        for stream in (False, True):
            before = len(engine.requests)
            with unread(server, prompt=["a", "b"], n=2, min_tokens=1, stream=stream):
                wait_for(lambda before=before: len(engine.requests) > before, HANG)
                response = server.post(prompt="Hi", stream=True)
                assert "max_queued_requests" in refusal(response, 429)["message"]
                assert int(response.headers["Retry-After"]) > 0
                assert server.http.post("/v1/embeddings", json={"input": "x"}).status_code == 429
                assert server.http.get("/health").is_success
            wait_for(is_free, HANG)
