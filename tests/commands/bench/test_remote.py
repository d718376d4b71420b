"""Timing a server: rates from known arrival times, and the habits of other servers."""

import json
import socket
import threading
from types import SimpleNamespace

import pytest

from kodkod.commands.bench.cells import Skipped
from kodkod.commands.bench.http import endpoint
from kodkod.commands.bench.http.endpoint import Endpoint
from kodkod.commands.bench.http.remote import measure_remote
from kodkod.commands.bench.http.streams import joint_rate, read_reply
from kodkod.commands.bench.plan import PlanOverrides
from kodkod.errors import KodkodError
from tests.commands.bench.mock_server import Habits, serving


class Ticks(threading.local):
    """Each thread's own clock, which gains 10 ms at each reading: once for a request, and once for each event."""

    now = 0.0

    def __call__(self):
        self.now += 0.01
        return self.now


@pytest.fixture
def measure(monkeypatch):
    def run(habits, model=None, key=None, **overrides):
        ticks, complete = Ticks(), Endpoint.complete

        def from_zero(*arguments, **options):
            ticks.now = 0.0
            return complete(*arguments, **options)

        monkeypatch.setattr(endpoint, "time", SimpleNamespace(perf_counter=ticks))
        monkeypatch.setattr(Endpoint, "complete", from_zero)
        with serving(habits) as url:
            return measure_remote(
                Endpoint(url, key), model, PlanOverrides(**{"batches": (1, 3), "contexts": (101,)} | overrides)
            )

    return run


def rates(report):
    return [cell.tokens_per_second for cell in report.decode]


@pytest.mark.parametrize(
    ("habits", "rate", "note"),
    [
        (Habits(), 100, None),
        (Habits(chat_only=True), 100, None),
        (Habits(per_chunk=4), 400, None),
        (Habits(per_chunk=4, usage="whole"), 400, None),
        (Habits(per_chunk=4, unknown_fields=("ignore_eos", "stream_options")), 400, None),
        (Habits(per_chunk=4, stops_after=40, unknown_fields=("ignore_eos",)), 400, "ended some replies early"),
        (Habits(per_chunk=4, stops_after=40, usage="whole"), 100, "count chunks and may be low"),
        (Habits(models=("mock", "other")), 100, "lists 2 models"),
    ],
)
def test_rates_whatever_the_servers_habits(measure, habits, rate, note):
    report = measure(habits)
    assert rates(report) == pytest.approx([rate, 3 * rate])
    assert report.prefill[0].first_token_seconds == pytest.approx(0.01)
    assert report.prefill[0].tokens_per_second == pytest.approx(10_100)
    assert habits.bodies[-1]["prompt_tokens"] == 101 and report.model.name == "mock"
    assert note in " ".join(report.notes) if note else len(report.notes) == 1
    assert report.machine is report.memory is report.decode[0].bandwidth_share is None


def test_a_server_that_never_counts(measure):
    report = measure(Habits(usage="never"))
    assert rates(report) == pytest.approx([100, 300]) and "each word was taken for one" in report.notes[1]


def test_no_timed_prompt_shares_its_start_with_another_even_between_runs(measure):
    habits = Habits()
    for _ in range(2):
        measure(habits, batches=(1,))
    starts = [tuple(body["prompt"].split()[:8]) for body in habits.bodies]
    assert len(starts) == len(set(starts)) == 24


def test_the_long_context_shrinks_to_what_the_server_takes(measure):
    report = measure(Habits(context=4096), contexts=None, batches=(1,))
    assert [cell.context for cell in report.decode] == [128, 3840]
    assert [cell.context for cell in report.prefill if cell.skipped] == [7936, 16384]
    (cell,) = measure(Habits(context=4096), contexts=(5000,), batches=(1,)).decode
    assert cell.skipped == "The server answered HTTP 400: The context holds 4096 tokens."


@pytest.mark.parametrize(
    ("habits", "cause"), [(Habits(stops_after=2), "too soon"), (Habits(per_chunk=1000), "in one piece")]
)
def test_replies_that_cannot_be_timed(measure, habits, cause):
    assert all(cause in cell.skipped for cell in measure(habits).decode)


def test_keys_and_model_names(measure):
    assert measure(Habits(key="secret"), key="secret").model.name == "mock"
    assert measure(Habits(models=None), model="mine").model.name == "mine"
    with pytest.raises(KodkodError, match=r"needs an API key.*--api-key"):
        measure(Habits(key="secret"))
    with pytest.raises(KodkodError, match="refused the API key"):
        measure(Habits(key="secret"), key="wrong")
    with pytest.raises(KodkodError, match="name the model"):
        measure(Habits(models=None))


def test_a_server_that_is_down():
    with socket.socket() as deaf, pytest.raises(KodkodError, match="Check that the server is running"):
        deaf.bind(("127.0.0.1", 0))
        measure_remote(Endpoint(f"127.0.0.1:{deaf.getsockname()[1]}", None), None, PlanOverrides())


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/v1/models"])
def test_spellings_of_a_url(tail):
    assert Endpoint(f"https://example.test/llm{tail}", None).url == "https://example.test/llm/v1"


def reply(start, gap, count):
    events = [(start + gap * index, json.dumps({"choices": [{"text": "a"}]}).encode()) for index in range(count)]
    return read_reply(0, events, count)


def test_only_the_time_in_which_all_replies_run_counts():
    assert joint_rate([reply(1, 0.1, 50), reply(3.05, 0.25, 50)]) == pytest.approx(10 + 4)
    with pytest.raises(Skipped, match="did not generate 2 replies at once"):
        joint_rate([reply(1, 0.1, 50), reply(6, 0.1, 50)])


@pytest.mark.parametrize(
    ("data", "cause"), [(b'{"error": {"message": "No memory"}}', "mid-reply: No memory"), (b"[1]", "other than a")]
)
def test_a_stream_that_breaks(data, cause):
    with pytest.raises(Skipped, match=cause):
        read_reply(0, [(1, data)], 8)
