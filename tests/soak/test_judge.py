"""The soak can fail: its judge finds each kind of breach, and accepts only what has a cause."""

import json
import mmap
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from safetensors.torch import load_file

pytest.importorskip("psutil")

from benchmarks.soak.client import Attempt, Choice, Endpoint, attempt
from benchmarks.soak.judge import History, Judge, Period
from benchmarks.soak.quiet import Quiet
from benchmarks.soak.traffic import CONTEXT, BadCase, Case, traffic
from benchmarks.soak.vitals import Sample, Usage, held_megabytes, leaks
from tests import tiny

CASE = Case(("Hello",), 6, stream=True, logprobs=1)
HISTORY = History([Period(10, 20)], [("a", Period(0, 40)), ("b", Period(30, 99))])
KILLED = "The engine's process was killed."


def model(folder, seed=0):
    return tiny.dense(folder, seed=seed, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def oracles(tmp_path_factory):
    return {name: Quiet(model(tmp_path_factory.mktemp(name), seed)).answer for seed, name in enumerate("ab")}


def answered(answer, **changes):
    choice = Choice(answer.text, list(answer.logprobs), answer.reason)
    return replace(Attempt(CASE, 1, 2, "answer", 200, "", "a", {0: choice}, answer.count), **changes)


def test_a_reply_is_right_only_if_it_is_the_whole_answer_of_the_loaded_model(oracles):
    judge, (a, b) = Judge(oracles, HISTORY), (oracle(CASE, 0) for oracle in oracles.values())
    assert judge.fault(answered(a)) is judge.fault(answered(b, model="b", sent=35, ended=36)) is None
    for wrong, fault in [
        (answered(replace(a, text=a.text[:-1])), "choice 0 is"),
        (answered(replace(a, text=a.text[:4] + "~" + a.text[5:])), "choice 0 is"),
        (answered(replace(a, reason="stop")), "choice 0 is"),
        (answered(replace(a, reason=None)), "only the choices []"),
        (answered(a, case=replace(CASE, n=2)), "only the choices [0]"),
        (answered(a, tokens=5), "5 completion tokens, not 6"),
        (answered(replace(a, logprobs=a.logprobs[1:])), "5 logprobs"),
        (answered(replace(a, logprobs=(a.logprobs[0] - 0.1, *a.logprobs[1:]))), "off by 0.100"),
        (answered(b), "choice 0 is"),
        (answered(b, model="b"), "not the loaded model"),
        (answered(a, sent=41, ended=42), "not the loaded model"),
        (answered(replace(b, reason=None), end="left"), "choice 0 is"),
    ]:
        assert fault in judge.fault(wrong)
    assert judge.fault(answered(replace(a, text=a.text[:5], reason=None), end="left")) is None


@pytest.mark.parametrize(("share", "right"), [(0.999, True), (0.97, False)])
def test_another_token_is_right_only_at_a_near_tie(tmp_path, oracles, share, right):
    """Token 7 gets a share of the logit of the answer's third token, which is between 5 and 15."""
    folder, favourite = model(tmp_path), oracles["a"](CASE, 0).tokens[2]
    head = load_file(folder / "model.safetensors")["lm_head.weight"].clone()
    head[7] = share * head[favourite]
    tiny.edit_tensors(folder, {"lm_head.weight": head})
    oracle = Quiet(folder).answer
    other, judge = oracle(CASE, 0, ((favourite, -100.0),)), Judge({"a": oracle}, HISTORY)
    assert other.tokens[2] == 7
    assert (judge.fault(answered(other)) is None, judge.ties) == (right, right)


@pytest.mark.parametrize(
    ("case", "sent", "status", "message", "explained"),
    [
        (CASE, 9.5, 200, KILLED, True),
        (CASE, 19.5, 503, KILLED, True),
        (CASE, 21, 503, KILLED, False),
        (CASE, 8, 200, KILLED, False),
        (CASE, 15, 500, KILLED, False),
        (CASE, 15, 200, "The model was unloaded.", False),
        (CASE, 1, 400, "n is 0", False),
        (BadCase("", b"", "JSON"), 1, 400, "It is not JSON.", True),
        (BadCase("", b"", "JSON"), 1, 400, "No.", False),
    ],
)
def test_an_error_needs_a_cause(case, sent, status, message, explained):
    assert (Judge({}, HISTORY).fault(Attempt(case, sent, sent + 1, "error", status, message)) is None) == explained


def test_a_bad_request_must_be_refused():
    assert "accepted" in Judge({}, HISTORY).fault(Attempt(BadCase("", b"", "JSON"), 1, 2, "answer", 200))


CHUNK = {"model": "a", "choices": [{"index": 0, "text": "", "logprobs": None, "finish_reason": None}]}


@pytest.mark.parametrize(
    ("events", "then", "fault"),
    [
        ([json.dumps(CHUNK)], None, "neither [DONE] nor an error"),
        ([json.dumps(CHUNK), "[DONE]"], None, "only the choices []"),
        ([], b"", "hung"),
        ([], b": ping\n\n", "hung"),
    ],
)
def test_a_stream_that_stops_short_or_never_ends_is_a_breach(events, then, fault):
    def serve():
        with listener.accept()[0] as link, suppress(ConnectionError):
            while not link.recv(65536).endswith(b"}"):
                pass
            link.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            link.sendall("".join(f"data: {event}\n\n" for event in events).encode())
            while then is not None and not over.is_set():
                link.sendall(then)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        over, server = threading.Event(), threading.Thread(target=serve)
        server.start()
        record = attempt(Endpoint(listener.getsockname()[1], "key", 60 if then is None else 0.1), CASE)
        over.set()
        server.join()
    assert fault in Judge({}, History([], [("a", Period(0, record.ended))])).fault(record)


@pytest.mark.parametrize(
    ("last", "leak"),
    [
        ({}, None),
        ({"pages_used": 1}, "1 pages"),
        ({"open_requests": 1}, "1 requests"),
        ({"server": Usage("server", 1, 109, 4, 10)}, "server's memory"),
        ({"server": Usage("server", 1, 100, 7, 10)}, "server's threads"),
        ({"server": Usage("server", 1, 100, 4, 11)}, "server's descriptors"),
        ({"engine": Usage("engine", 3, 309, 4, 5)}, "engine's memory"),
        ({"engine": Usage("engine", 3, 300, 5, 5)}, "engine's threads"),
        ({"engine": Usage("engine", 3, 300, 4, 6)}, "engine's descriptors"),
    ],
)
def test_growth_counts_after_warm_up_and_within_an_engines_life(last, leak):
    def sample(requests, server, engine, pid):
        return Sample(requests, Usage("server", 1, server, 4, 10), Usage("engine", pid, engine, 4, 5), 0, 0, 0)

    samples = [sample(100, 60, 200, 2), sample(400, 100, 200, 2), sample(500, 100, 250, 3), sample(800, 100, 300, 3)]
    found = list(leaks([*samples, replace(sample(2000, 101, 301, 3), **last)], clients=2))
    assert [leak in each for each in found] == [True] * (leak is not None)


def test_memory_counts_what_is_allocated_and_not_what_is_mapped(tmp_path):
    with open(tmp_path / "library", "w+b") as file, mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE) as allocated:
        file.truncate(len(allocated))
        before = held_megabytes(os.getpid())
        with mmap.mmap(file.fileno(), 0) as mapped:
            allocated.write(mapped)
            grown = held_megabytes(os.getpid()) - before
    assert 56 < grown < 72


def test_the_traffic_follows_from_its_seed():
    assert traffic(50, 1) == traffic(50, 1) != traffic(50, 2)
