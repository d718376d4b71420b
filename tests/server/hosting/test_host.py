"""Loading, swapping, idling and restarting, with scripted engines."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.embedded import embedded
from tests.server.fake_engines import model_folder, replace_file
from tests.server.running import events, wait_for  # isort: split

from kodkod.protocol.types import CacheMode
from kodkod.server.hosting.host import ModelHost
from kodkod.server.hosting.served import ModelToLoad, read_files
from kodkod.server.http.keys import KeyFile
from kodkod.settings.schema import Settings
from tests import tiny

API_KEY = {"Authorization": "Bearer guest"}


@contextmanager
def hosting(first="a", **settings):
    Path("api_tokens.yml").write_text("api_key: guest\nadmin_key: boss\n")
    with embedded(KeyFile(Path("api_tokens.yml")), **{"inline_model_loading": True} | settings) as server:
        server.http.headers["Authorization"] = "Bearer boss"
        if first:
            target = server.services.catalog.configure(first, Path("models", first))
            server.call(server.host.load(lambda _: target))
        server.host.starting = False
        yield server


def answerer(server, **body):
    reply = server.complete(prompt="Hi", **body)
    assert Path(reply["model"]).name == reply["choices"][0]["text"]
    return reply["model"]


def load(server, name, **body):
    with server.http.stream("POST", "/v1/model/load", json={"model_name": name, **body}) as response:
        assert response.status_code == 200, response.read()
        return list(events(response))


@contextmanager
def open_reply(server):
    """The rest of a stream that has begun, and ends only when its engine's `finish` is set."""
    with server.open_stream(prompt="Hi", min_tokens=1) as response:
        chunks = events(response)
        next(chunks)
        yield chunks


def signal(server, event):
    async def set_it():
        event.set()

    server.call(set_it())


def waiting(server):
    """How many are in their turn or queue for one."""
    queue = server.host._queue
    return queue.locked() + len(queue._waiters or ())


def test_a_load_reports_its_progress_and_applies_its_fields(engines):
    with hosting(first=None) as server:
        assert server.http.get("/health").status_code == 200
        for route in ("/v1/model", "/props", "/v1/lora"):
            assert server.http.get(route).status_code == 503
        assert "/v1/model/load" in server.post(prompt="Hi").json()["detail"]
        steps = load(server, "a", max_seq_len=512, cache_mode="q8", gpu_split=None)
        assert [tuple(step.values()) for step in steps] == [
            ("model", 1, 2, "processing"),
            ("model", 2, 2, "processing"),
            ("model", 2, 2, "finished"),
        ]
        assert engines.started[0].options.cache_mode == CacheMode(8, 8)
        parameters = server.http.get("/v1/model").json()["parameters"]
        assert (parameters["max_seq_len"], parameters["cache_mode"]) == (512, "Q8")


def test_a_loaded_model_is_loaded_again_only_for_other_settings(engines):
    with hosting(max_seq_len=512) as server:
        done = {"model_type": "model", "module": 1, "modules": 1, "status": "finished"}
        assert load(server, "a") == load(server, "a", max_seq_len=512) == [done]
        load(server, "a", max_seq_len=256)
        assert [engine.options.max_seq_len for engine in engines.started] == [512, 256]


def test_settings_reach_other_models_only_as_defaults(engines):
    replace_file(Path("models/b/tabby_config.yml"), "model:\n  chunk_size: 64\n")
    with hosting(max_seq_len=512, cache_mode=CacheMode(4, 4), use_as_default=("cache_mode",)) as server:
        load(server, "b", chunk_size=128)
        assert answerer(server, model="a") == "a"
    seen = [(one.options.max_seq_len, str(one.options.cache_mode), one.options.chunk_size) for one in engines.started]
    assert seen == [(512, "Q4", 2048), (None, "Q4", 64), (512, "Q4", 2048)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "model_name"),
        ({"model_name": ""}, "name"),
        ({"name": "hug"}, "Did you mean 'huge'"),
        ({"model_name": "b", "cache_mode": "Q5"}, "cache_mode"),
        *[({"model_name": name}, "outside") for name in ("../outside", "..\\outside", "/outside")],
    ],
)
def test_a_bad_load_request_is_a_400(engines, body, message):
    model_folder(Path("outside"))
    with hosting() as server:
        response = server.http.post("/v1/model/load", json=body)
        assert response.status_code == 400 and message in response.json()["detail"]
        assert answerer(server) == "a" and engines.names == ["a"]


def test_a_failed_load_does_not_lose_the_model(engines):
    replace_file(Path("models/b/tokenizer.json"), "{")
    replace_file(model_folder(Path("models/gem")) / "config.json", '{"architectures": ["Unheard"]}')
    with hosting() as server:
        assert "Unheard" in load(server, "gem")[-1]["error"]["message"]
        assert "tokenizer.json" in load(server, "b", skip_queue=True)[-1]["error"]["message"]
        assert engines.started[0].alive
        assert "memory" in load(server, "huge")[-1]["error"]["message"]
        assert answerer(server) == "a"
        response = server.post(prompt="Hi", model="huge", stream=True)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "model_load_failed")
        assert server.http.get("/health").status_code == 200 and answerer(server) == "a"


def test_who_may_swap_by_naming_a_model(engines):
    model_folder(Path("models/more/c"))
    with hosting(use_dummy_models=True) as server:

        def as_guest(name):
            return server.http.post("/v1/completions", json={"prompt": "Hi", "model": name}, headers=API_KEY)

        assert [as_guest(name).status_code for name in ("", "a", "./a", "gpt-3.5-turbo")] == [200] * 4
        assert [as_guest(name).status_code for name in ("b", "absent", "../a")] == [401, 200, 200]
        assert [answerer(server, model=name) for name in ("absent", "gpt-3.5-turbo", "b", "b")] == ["a", "a", "b", "b"]
        assert [answerer(server, model=name) for name in ("more/c", "./more/c", "c")] == ["more/c"] * 3
        assert server.post(prompt="Hi", model="../models/a").status_code == 400
        assert server.post(prompt="Hi", model="a", temperature=-1).status_code == 400
    assert engines.names == ["a", "b", "c"]


@pytest.mark.parametrize("key", [API_KEY, {}])
def test_without_inline_loading_another_model_is_refused_and_any_other_name_is_served(engines, key):
    model_folder(Path("models/more/c"))
    Path("models/alias").symlink_to("a")
    for file in ("notes/README.md", "llama/model.gguf"):
        Path("models", file).parent.mkdir()
        Path("models", file).touch()
    with hosting(inline_model_loading=False) as server:
        server.http.headers.update(key)
        for name in ("b", "./b/", "models/b", str(Path("models/b").absolute()), "more/c", "more", "llama"):
            for body in ({"prompt": "Hi", "stream": True}, {"messages": [{"role": "user", "content": "Hi"}]}):
                response = server.post(model=name, **body)
                assert (response.status_code, response.json()["error"]["param"]) == (400, "model")
                assert "/v1/model/load" in response.text and "inline_model_loading" in response.text
        for name in ("gpt-4o", "org/name", "llama3:8b", "/srv/x.gguf", "a\0", "x" * 5000, ".", "alias", "models/a"):
            assert answerer(server, model=name) == "a"
        assert answerer(server, model="notes") == "a"
    assert engines.names == ["a"]


@pytest.mark.parametrize("name", ["a", "./a", "alias"])
def test_the_start_up_model_keeps_its_settings_by_any_route(engines, name):
    Path("loras/style").mkdir(parents=True)
    Path("models/alias").symlink_to("a")
    with hosting(cache_mode=CacheMode(4, 4), loras=(("style", 1.0),)) as server:
        for back in (lambda: load(server, name), lambda: server.complete(prompt="Hi", model=name)):
            load(server, "b")
            back()
        load(server, name, max_seq_len=128)
    seen = [(str(engine.options.cache_mode), len(engine.adapters)) for engine in engines.started]
    assert seen == [("Q4", 1), ("FP16", 0), ("Q4", 1), ("FP16", 0), ("Q4", 1), ("Q4", 1)]


def test_a_folder_for_each_bitrate_is_listed_by_bitrate(engines):
    for name in ("org/name/4.0bpw", "org/name/6.0bpw", "a/checkpoint-1"):
        model_folder(Path("models", name))
    with hosting() as server:
        names = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
        assert names == ["a", "b", "huge", "org/name/4.0bpw", "org/name/6.0bpw"]
        assert answerer(server, model=names[-1]) == answerer(server, model="org/name") == names[-1]


def test_p29_a_swap_waits_for_the_stream_and_happens_once(engines):
    with hosting() as server, ThreadPoolExecutor() as pool, open_reply(server) as rest:
        answers = []
        for name in "bba":
            answers.append(pool.submit(answerer, server, model=name))
            wait_for(lambda: waiting(server) == len(answers))
        assert engines.names == ["a"]
        signal(server, engines.started[0].finish)
        assert list(rest)[-1] == "[DONE]"
        assert [answer.result() for answer in answers] == ["b", "b", "a"]
    assert engines.names == ["a", "b", "a"]


def test_p29_an_unload_among_swaps(engines):
    with hosting() as server, ThreadPoolExecutor() as pool, open_reply(server) as rest:
        replies = [pool.submit(server.post, prompt="Hi", model="b") for _ in range(2)]
        wait_for(lambda: waiting(server) == 2)
        assert server.http.post("/v1/model/unload").json() is None
        assert "unloaded" in list(rest)[-1]["error"]["message"]
        for reply in (reply.result().json() for reply in replies):
            assert reply.get("model") == "b" or "unloaded" in reply["error"]["message"]
        assert server.http.get("/v1/model").status_code == server.http.post("/v1/model/unload").status_code == 503
        assert server.http.get("/health").status_code == 200
        assert engines.names == ["a", "b"] and not engines.started[-1].alive


def test_an_unload_does_not_undo_a_later_load(engines):
    with hosting() as server, ThreadPoolExecutor() as pool:
        first = engines.started[0]
        first.exited.clear()
        unloading = pool.submit(server.http.post, "/v1/model/unload")
        wait_for(lambda: not first.alive)
        loading = pool.submit(load, server, "b")
        wait_for(lambda: waiting(server) == 2, patience=60)
        signal(server, first.exited)
        assert unloading.result().is_success and loading.result()[-1]["status"] == "finished"
        assert answerer(server) == "b"


def test_an_idle_model_can_drop_an_adapter_that_no_longer_loads(engines):
    Path("loras/gone").mkdir(parents=True)
    with hosting(idle_unload_seconds=0.05, loras=(("gone", 1.0),)) as server:
        wait_for(lambda: not engines.started[0].alive)
        engines.refuse = lambda options: options.adapters
        assert server.post(prompt="Hi").status_code == 503
        assert server.http.post("/v1/lora/unload").is_success and answerer(server) == "a"


def test_skip_queue_cuts_a_reply_and_says_why(engines):
    with hosting() as server, open_reply(server) as rest:
        assert load(server, "b", skip_queue=True)[-1]["status"] == "finished"
        assert "make way for b" in list(rest)[-1]["error"]["message"]


@contextmanager
def connection(server, route, **body):
    data = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer boss\r\nContent-Length: {len(data)}"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as link:
        link.sendall(f"{head}\r\n\r\n{data}".encode())
        yield


@pytest.mark.parametrize("route", ["/v1/model/load", "/v1/completions"])
def test_a_load_that_has_begun_outlives_its_client(engines, route):
    body = {"model_name": "b"} if "load" in route else {"model": "b", "prompt": "Hi"}
    with hosting() as server, ThreadPoolExecutor() as pool:
        engines.gate.clear()
        with connection(server, route, **body):
            wait_for(lambda: engines.loading)
        answer = pool.submit(answerer, server)
        wait_for(lambda: waiting(server) == 1 + ("load" in route) and not answer.done())
        assert server.http.get("/health").status_code == 200
        signal(server, engines.gate)
        assert answer.result() == "b" and engines.names == ["a", "b"]


def test_a_swap_that_is_still_waiting_leaves_with_its_client(engines):
    with hosting() as server, open_reply(server):
        with connection(server, "/v1/completions", model="b", prompt="Hi"):
            wait_for(lambda: waiting(server))
        wait_for(lambda: not waiting(server))
        assert answerer(server) == "a"


def test_no_request_keeps_its_lease(engines):
    with hosting() as server:
        assert server.post(prompt=[10**6]).status_code == 400
        for stream in (False, True) * 5:
            with connection(server, "/v1/completions", prompt="Hi", min_tokens=1, stream=stream):
                pass
        with open_reply(server):
            pass
        assert answerer(server, model="b") == "b"


def test_an_idle_model_is_unloaded_and_comes_back_as_it_was(engines):
    Path("loras/style").mkdir(parents=True)
    with hosting(idle_unload_seconds=0.05) as server:
        server.http.post("/v1/lora/load", json={"loras": [{"name": "style", "scaling": 0.5}]})
        with open_reply(server) as rest:
            server.call(asyncio.sleep(0.15))
            signal(server, engines.started[-1].finish)
            assert list(rest)[-1] == "[DONE]"
        wait_for(lambda: not engines.started[-1].alive)
        loads = len(engines.started)
        for route in ("/health", "/v1/model", "/props"):
            assert server.http.get(route).status_code == 200
        assert server.http.post("/v1/token/encode", json={"text": "Hi"}).status_code == 200
        assert [card["id"] for card in server.http.get("/v1/models", headers=API_KEY).json()["data"]] == ["a"]
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}, headers=API_KEY).status_code == 200
        assert len(engines.started) == loads + 1
        assert [(one.folder.name, one.scaling) for one in engines.started[-1].adapters] == [("style", 0.5)]


def test_adapters_succeed_and_fail_by_name(engines):
    for name in ("one", "two", "foreign"):
        Path("loras", name).mkdir(parents=True)
    with hosting() as server:

        def load_loras(*names):
            return server.http.post("/v1/lora/load", json={"loras": [{"name": name} for name in names]})

        def applied():
            listed = [card["id"] for card in server.http.get("/v1/lora").json()["data"]]
            assert listed == [adapter.folder.name for adapter in engines.started[0].adapters]
            return listed

        reply = load_loras("one", "absent", "foreign", "two").json()
        assert (reply["success"], reply["failure"], applied()) == (
            ["one", "two"],
            ["absent", "foreign"],
            ["one", "two"],
        )
        assert "another model" in reply["errors"]["foreign"]
        assert load_loras("foreign").json()["success"] == [] and applied() == ["one", "two"]
        assert load_loras("two").json()["success"] == applied() == ["two"]
        assert load_loras("../models/a").status_code == load_loras().status_code == 400
        listed = [(card["id"], card["object"], card["scaling"]) for card in server.http.get("/v1/loras").json()["data"]]
        assert listed == [("foreign", "lora", None), ("one", "lora", None), ("two", "lora", 1)]
        assert len(server.http.get("/v1/lora/list", headers=API_KEY).json()["data"]) == 1
        assert server.http.post("/v1/lora/unload").status_code == 200 and applied() == []


def test_lists_depend_on_the_key(engines):
    Path("models/.partial").mkdir()
    Path("models/notes.txt").touch()
    with hosting("b", use_dummy_models=True) as server:
        for route in ("/v1/models", "/v1/model/list"):
            ids = [[card["id"] for card in server.http.get(route, headers=key).json()["data"]] for key in ({}, API_KEY)]
            assert ids == [["gpt-3.5-turbo", "b", "a", "huge"], ["gpt-3.5-turbo", "b"]]
        assert server.http.get("/v1/models/a").json()["parameters"] is None
        assert server.http.get("/v1/models/b", headers=API_KEY).json() == server.http.get("/v1/model").json()
        for name in ("a", "org/absent"):
            assert server.http.get(f"/v1/models/{name}", headers=API_KEY).status_code == 404


def test_chat_and_embedding_models_in_one_folder_are_listed_apart(engines, monkeypatch):
    def exists(path, real=Path.exists):
        if path.parent.name == "huge":
            raise PermissionError(13, "Permission denied")
        return real(path)

    Path("models/A-MiniLM").mkdir()
    Path("models/A-MiniLM/modules.json").write_text("[]")
    with hosting("b") as server:
        monkeypatch.setattr(Path, "exists", exists)
        replies = [server.http.get(route).json() for route in ("/v1/models", "/v1/model/embedding/list")]
        assert [[card["id"] for card in reply["data"]] for reply in replies] == [["b", "a", "huge"], ["A-MiniLM"]]


def test_restarts_back_off_and_outlast_failed_loads(engines, monkeypatch):
    host, delays, real_sleep = ModelHost(), [], asyncio.sleep
    engines.refuse = lambda options: len(delays) in (2, 3)

    async def sleep(seconds):
        assert "restarted" in host.problem
        delays.append(seconds)

    async def crash_repeatedly():
        await host.load(lambda _: ModelToLoad("a", Path("models/a"), Settings()))
        while len(delays) < 8:
            await engines.started[-1].close("It crashed.")
            while not host.model.engine.alive:
                await real_sleep(0)
        await host.close()

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(crash_repeatedly())
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]
    assert len(engines.started) == 7 and not any(engine.alive for engine in engines.started)


@pytest.mark.parametrize("stage", ["waits for a reply", "is loading"])
def test_a_swap_that_the_servers_end_overtakes_gets_a_503_and_starts_no_engine(engines, stage):
    with hosting() as server, ThreadPoolExecutor(1) as pool, open_reply(server):
        engines.gate.clear()
        swapping = pool.submit(server.post, prompt="Hi", model="b")
        wait_for(lambda: waiting(server))
        if stage == "is loading":
            signal(server, engines.started[0].finish)
            wait_for(lambda: engines.loading)
        server.call(server.host.close())
        signal(server, engines.gate)
        for reply in (swapping.result(), server.post(prompt="Hi")):
            assert reply.status_code == 503 and reply.json()["error"]["code"] == "server_stopping"
        assert engines.names == ["a"]


@pytest.mark.parametrize("nested", [{}, {"eos_token_id": 7}])
def test_a_multimodal_folder_has_its_end_tokens_and_template(tmp_path, nested):
    folder = tiny.dense(tmp_path, "mistral")
    text = json.loads((folder / "config.json").read_text()) | {"eos_token_id": None} | nested
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6], "top_k": 64}')
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    tokenizer, template, suggested = read_files(ModelToLoad("m", folder, Settings()))
    assert tokenizer.eos_ids == {tiny.EOS, 5, 6, *nested.values()} and suggested == {"top_k": 64}
    assert template.render([{"role": "user", "content": "Hi"}]) == "Hi!"
