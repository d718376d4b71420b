"""Request ids, the log's two forms, and what must never get into it."""

import io
import json
import logging
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.embedded import embedded
from tests.server.hosting.test_admin import load  # isort: split

from kodkod.server.http.keys import KeyFile
from kodkod.system.logs import LogFormat, held_back
from tests.server.fake_engines import replace_file
from tests.server.running import wait_for

KEY, ADMIN_KEY, NEW_KEY = "key-0123456789", "admin-0123456789", "newer-0123456789"
FORGED = "x\r\n2030-01-01 00:00:00 ERROR   forged\x1b[2J\x85\u2028\u202e\x00"
EVERYTHING = {"log_requests": True, "log_prompt": True, "log_generation_params": True, "inline_model_loading": True}


@contextmanager
def logged(as_json, secrets=()):
    handler, root = logging.StreamHandler(io.StringIO()), logging.getLogger()
    handler.setFormatter(LogFormat(as_json, secrets))
    root.addHandler(handler)
    try:
        yield handler.stream.getvalue
    finally:
        root.removeHandler(handler)


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.INFO, "kodkod")


@pytest.mark.parametrize("offered", ["trace-1.a:B_2", "", "a b", "é", "x" * 129, "%s]"])
def test_a_plain_id_is_kept_and_any_other_replaced(offered):
    with logged(False) as log, embedded() as server:
        sent = [server.http.get("/v1/models", headers={"X-Request-Id": offered.encode()}) for _ in range(2)]
    ids = [response.headers["x-request-id"] for response in sent]
    assert re.findall(r"INFO +\[(.*)\] GET /v1/models 200", log()) == ids
    assert ids == [offered] * 2 if offered.startswith("trace") else len(set(ids) - {offered}) == 2


def test_every_kind_of_reply_has_an_id_and_a_faults_traceback_has_the_same(engines):
    with logged(True) as log, embedded() as server:
        load(server)
        with server.open_stream(prompt="Hi") as streamed:
            replies = [streamed, server.http.get("/health"), server.http.get("/absent"), server.post(prompt=[])]
        replies.append(server.http.get("/v1/models", headers={"Origin": "http://page.test"}))
        engines.started[0].info = None
        replies.append(server.post(prompt="Hi"))
        wait_for(lambda: "Traceback" in log())
    assert [reply.status_code for reply in replies] == [200, 200, 404, 400, 403, 500]
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)
    (fault,) = (record for record in map(json.loads, log().splitlines()) if "Traceback" in record["message"])
    assert fault["request_id"] == replies[-1].headers["x-request-id"]


def test_a_json_record_has_the_requests_figures(engines):
    with logged(True) as log, embedded(inline_model_loading=True) as server:
        server.host.starting = False
        server.http.get("/health/ready"), server.http.get("/metrics")
        reply = server.post(prompt=[5, 6, 7], model="a")
    records = [json.loads(line) for line in log().splitlines()]
    (record,) = (record for record in records if "status" in record)
    expected = {"request_id": reply.headers["x-request-id"], "level": "INFO", "path": "/v1/completions", "status": 200}
    expected |= {"model": "a", "outcome": "finished", "prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": 1}
    assert record.items() >= expected.items() and record["time"].endswith("+00:00")
    assert "request_id" not in next(record for record in records if record["message"] == "Loading a")


@pytest.mark.parametrize("as_json", [False, True])
def test_no_key_reaches_the_log_wherever_it_is_sent(engines, as_json):
    Path("api_tokens.yml").write_text(f"api_key: {KEY}\nadmin_key: {ADMIN_KEY}\n")
    keys = KeyFile(Path("api_tokens.yml"))
    with logged(as_json, keys.secrets) as log, embedded(keys, **EVERYTHING) as server:
        load(server)
        Path("api_tokens.yml").write_text(f"api_key: {NEW_KEY}\nadmin_key: {ADMIN_KEY}\n")
        server.http.get("/v1/models?key=wrong-0123456789", headers={"Authorization": "Bearer wrong-0123456789"})
        server.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        for key in (KEY, ADMIN_KEY, NEW_KEY):
            server.http.get(f"/v1/{key}", headers={"User-Agent": key, "X-Request-Id": key})
            server.complete(prompt=f"My key is {key}.", model=key, stop=key, api_key_other="other-0123456789")
    assert log().count("My key is ....") == 6 and "0123456789" not in log()


@pytest.mark.parametrize("as_json", [False, True])
def test_a_users_text_cannot_forge_a_record_or_steer_a_terminal(engines, as_json):
    replace_file(Path("models/a/chat_template.jinja"), "{{ raise_exception(messages[0].content) }}")
    with logged(as_json) as log, embedded(**EVERYTHING) as server:
        load(server)
        server.complete(prompt=FORGED, stop=FORGED, **{FORGED: FORGED})
        server.post(prompt="Hi", model=FORGED), server.post(messages=[{"role": FORGED, "content": FORGED}])
        server.http.post("/v1/model/load", json={"model_name": "b", FORGED: 1})
        server.http.get("/x%0D%0A2030-01-01%1B")
        logging.getLogger("kodkod").error("A library quotes %s\udc80", FORGED)
    lines = log().encode().decode().split("\n")[:-1]
    assert log().count("forged") > 8 and all(line.isprintable() for line in lines)
    assert not any(line.startswith("2030") for line in lines)
    assert not as_json or f"A library quotes {FORGED}\udc80" in [json.loads(line)["message"] for line in lines]


def test_a_large_body_is_neither_parsed_for_the_log_nor_shown():
    with logged(False) as log, embedded(log_requests=True) as server:
        server.post(prompt="Hi", padding="x" * 2**22)
    assert re.search(r"has the body of 41943\d\d bytes", log()) and len(log()) < 2000


def test_records_that_are_held_back_come_out_even_after_an_error():
    with logged(False) as log:
        with pytest.raises(ValueError), held_back():
            logging.getLogger("kodkod").warning("early")
            assert not log()
            raise ValueError
        assert log().count("early") == 1
