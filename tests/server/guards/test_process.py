"""Requests far past the default limits, against a server process under caps on memory and CPU time."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.fake_engines import model_folder, replace_file
from tests.server.guards.clients import HANG, HELLO, chunk, opened, refusal, unread
from tests.server.running import serving, wait_for  # isort: split

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow

MB = 2**20
TEMPLATE = (  # without constants, which Jinja would work out for every chat as it compiles
    "{% if mood == 'big' %}{{ mood * 10**11 }}{% elif mood == 'long' %}{{ mood | length ** (9 ** 12) }}{% endif %}"
    "{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = model_folder(tmp_path_factory.mktemp("capped") / "a")
    replace_file(folder / "chat_template.jinja", TEMPLATE)
    # Each core would get an arena, and a thread of the tokenizer, whose reserved addresses count.
    env = {"MALLOC_ARENA_MAX": "2", "RAYON_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}
    with serving(folder, command=(sys.executable, "-m", "tests.server.guards.capped"), env=env) as server:
        server.http.timeout = HANG
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(autouse=True)
def still_serves(server):
    """It prints the server's CPU time for the test, which `-rP` shows."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    yield
    print(f"{sum(process.cpu_times()[:2]) - before:.2f} s")
    wait_for(lambda: server.post(messages=HELLO).is_success, HANG)


def repeated(item, count):
    return "[" + ",".join([item] * count) + "]"


CASES = {
    "a large body": (413, "completions", lambda: f'"user": "{"x" * 200 * MB}"'),
    "many values": (413, "completions", lambda: f'"metadata": {repeated("[]", 20 * MB)}'),
    "deep nesting": (400, "completions", lambda: f'"metadata": {"[" * 4_000_000}'),
    "deep nesting in a string": (400, "completions", lambda: f'"json_schema": "{"[" * 4_000_000}"'),
    "many fields": (400, "completions", lambda: ",".join(f'"{n}":1' for n in range(10**6))),
    "a huge n": (400, "completions", lambda: f'"n": {10**18}'),
    "many prompts": (400, "completions", lambda: f'"prompt": {repeated("[5]", 10**6)}'),
    "a huge prompt": (400, "completions", lambda: f'"prompt": "{"a fox " * 10 * MB}"'),
    "a huge prompt of ids": (400, "completions", lambda: f'"echo": true, "prompt": {repeated("300", 4_000_000)}'),
    "a huge message": (400, "chat/completions", lambda: f'"messages": [{{"content": "{"a fox " * 10 * MB}"}}]'),
    "many messages": (400, "chat/completions", lambda: f'"messages": {repeated("{}", 2_000_000)}'),
    "many faults": (400, "chat/completions", lambda: f'"messages": [{{"tool_calls": {repeated("0", 4_000_000)}}}]'),
    "many tools": (400, "chat/completions", lambda: f'"tools": {repeated("{}", 2_000_000)}'),
    "many stops": (400, "completions", lambda: f'"stop": {repeated("7", 4_000_000)}'),
    "a long stop": (400, "completions", lambda: f'"stop": "{"x" * 60 * MB}"'),
    "a long ban": (400, "completions", lambda: f'"banned_strings": "{"x" * 60 * MB}"'),
    "many banned ids": (400, "completions", lambda: f'"banned_tokens": "{"77," * 4_000_000}"'),
    "many biases": (400, "completions", lambda: f'"logit_bias": {json.dumps(dict.fromkeys(range(10**6), "x"))}'),
    "many breakers": (400, "completions", lambda: f'"dry_multiplier": 1, "dry_sequence_breakers": "{"x," * 10**6}"'),
    "a huge grammar": (400, "completions", lambda: f'"grammar": "{"x" * 60 * MB}"'),
    "a huge regex": (400, "completions", lambda: f'"regex_pattern": "{"x" * 60 * MB}"'),
    "a huge schema": (400, "completions", lambda: f'"json_schema": {{"enum": {repeated("1", 4_000_000)}}}'),
    "a huge text": (400, "token/encode", lambda: f'"text": "{"a fox " * 10 * MB}"'),
    "many bad ids": (400, "token/decode", lambda: f'"tokens": {repeated("-1", 4_000_000)}'),
    "many inputs": (400, "embeddings", lambda: '"input": ' + repeated('"x"', 4_000_000)),
    "p42 a huge string": (400, "chat/completions", lambda: '"template_vars": {"mood": "big"}'),
    "p42 a huge power": (400, "chat/completions", lambda: '"template_vars": {"mood": "long"}'),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_refused_in_a_short_message(server, name):
    status, route, fields = CASES[name]
    response = server.http.post(f"/v1/{route}", content=f'{{"prompt": "Hi", "messages": [{{}}], {fields()}}}')
    assert refusal(response, status)["message"] and len(response.content) < 2000


def test_bodies_that_never_end_are_refused_together(server):
    def send(_):
        with opened(server, "Transfer-Encoding: chunked", f"x-api-key: {server.key}") as link:
            with pytest.raises(ConnectionError):
                for _ in range(1000):
                    link.sendall(chunk(b" " * MB))
            return link.recv(12)

    with ThreadPoolExecutor(32) as pool:  # 2 GB, if each could reach the limit
        assert set(pool.map(send, range(32))) <= {b"HTTP/1.1 413", b"HTTP/1.1 429"}


def test_the_default_queue_fills(server):
    with ExitStack() as held:
        for _ in range(8):
            held.enter_context(unread(server, f"x-api-key: {server.key}", prompt="Hi", n=128, min_tokens=1))
        wait_for(lambda: server.post(prompt="Hi").status_code == 429, HANG)
