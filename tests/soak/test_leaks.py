"""P30: nothing that a request or a load leaves behind grows with their number."""

import asyncio
import gc
import json
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from kodkod.protocol.types import Constraint, Drafting, Finished, Request, Sampling
from tests import tiny
from tests.engine.draft.scripts import drafting_engine
from tests.engine.scripted import digest, run

COUNTS = [40, pytest.param(500, marks=pytest.mark.slow)]


def growth(send, count, settle=lambda: None):
    """The objects that stay after `count` requests that are all different. The same few come before each reading, so
    that the bounded caches hold the same."""

    def objects_after(numbers):
        for number in (*numbers, *range(17)):
            send(number)
        settle()
        sys._clear_type_cache()
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(range(100, 106))
    return objects_after(range(1000, 1000 + count)) - before


def test_p30_the_measure_sees_one_string_kept_for_each_request():
    kept = {}
    assert growth(lambda number: kept.setdefault(f"request {number}"), 100) >= 100 * 0.8


@pytest.mark.parametrize("count", COUNTS)
def test_p30_an_engine_keeps_nothing_of_varied_requests(count):
    engine, *segments = drafting_engine(digest, Drafting(tokens=2, dynamic=False), digest, cache_size=256)

    def send(number):
        rng, word = random.Random(number), f"w{number}"
        sampling = Sampling(
            temperature=0.5 + rng.random(),
            seed=number,
            logit_bias=((rng.randrange(90), rng.random()),),
            banned_tokens=(rng.randrange(100, 300),),
            repetition_penalty=1.1,
            penalty_range=number % 2 * number,
            dry_multiplier=1,
            dry_sequence_breakers=(word,),
        )
        prompt = tuple(rng.choices(range(3, 6), k=70))  # with repeats, so that DRY has run before the first reading
        grammar = (Constraint("regex", f"[!-#]+{word}"),)
        texts = {"stop_strings": (word,), "banned_strings": (word,), "constraints": grammar}
        engine.submit(Request(-number - 1, prompt, 3, sampling, **texts))
        engine.cancel(-number - 1)
        (reply,) = run(engine, Request(number, prompt, 3, sampling, ignore_eos=True, logprobs=1, **texts))
        assert isinstance(reply.end, Finished)
        for segment in segments:
            segment.batches.clear()

    assert growth(send, count) < count * 0.8


def varied_body(number):
    word = f"w{number}"
    schema = {"type": "object", "properties": {word: {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": word, "parameters": schema}}]
    messages = [{"role": "user", "content": word}]
    return {"model": word, "stop": word, "banned_strings": [word], "max_tokens": 4, "stream": number % 2 == 0} | [
        {"prompt": word, "regex_pattern": word},
        {"messages": messages, "json_schema": schema, "template_vars": {word: number}},
        {"messages": messages, "tools": tools, "tool_choice": "required"},
    ][number % 3]


async def drop_cancelled_timers():
    """A loop keeps them until it has a hundred."""
    for _ in range(500):
        asyncio.get_running_loop().call_later(60, print).cancel()
    await asyncio.sleep(0)


async def keep_to_one_thread():
    """A loop's pool gains a thread whenever the last is slow to go idle, which would count as growth."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))


def cycle(server, name):
    """Unload, and load again."""
    assert server.http.post("/v1/model/unload").status_code == 200
    assert '"finished"' in server.http.post("/v1/model/load", json={"model_name": name}).text


@pytest.mark.parametrize("count", COUNTS)
def test_p30_the_server_keeps_nothing_of_varied_requests_or_of_unloaded_models(count, tmp_path, monkeypatch, caplog):
    from tests.server.embedded import embedded
    from tests.server.fake_engines import FakeEngines, model_folder

    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "models" / "a")
    monkeypatch.setattr("kodkod.server.hosting.host.EngineClient", engines := FakeEngines())
    caplog.set_level("CRITICAL", "kodkod")  # pytest keeps every record
    with embedded(tool_format="hermes", use_as_default=("tool_format",)) as server:
        server.call(keep_to_one_thread())
        server.host.starting = False
        assert '"finished"' in server.http.post("/v1/model/load", json={"model_name": "a"}).text
        unloaded = []
        for _ in range(max(count // 50, 2)):
            unloaded += map(weakref.ref, (server.host.model.tokenizer, engines.started.pop()))
            cycle(server, "a")

        def send(number):
            unknown = {f"field_{number}_{each}": 1 for each in range(20)}
            assert server.post(**varied_body(number), **unknown).status_code == 200
            engines.started[0].requests.clear()

        # pydantic keeps the latest 16,384 short strings that it has parsed.
        pytest.importorskip("pydantic_core").from_json(json.dumps([f"s{number}" for number in range(100_000)]))
        assert growth(send, count, lambda: server.call(drop_cancelled_timers())) < count * 0.8
        assert not any(each() for each in unloaded)


@pytest.mark.slow
def test_p30_ten_real_loads_leave_the_server_as_the_first_did(tmp_path):
    from tests.server.running import serving

    psutil = pytest.importorskip("psutil")
    from benchmarks.soak.vitals import held_megabytes

    flags = ("--model-dir", tmp_path, "--tool-format", "hermes", "--use-as-default", "tool_format")
    with serving(tiny.dense(tmp_path / "a"), *flags, cwd=tmp_path) as server:
        server.http.headers["Authorization"] = f"Bearer {server.admin_key}"
        process, levels = psutil.Process(server.process.pid), []
        for turn in range(10):
            for number in range(50 * turn, 50 * turn + 50):
                response = server.post(**varied_body(number))
                assert response.status_code == 200 and '"error"' not in response.text
            cycle(server, "a")
            levels.append((held_megabytes(process.pid), process.num_fds(), len(process.children())))
    megabytes, descriptors, children = zip(*levels, strict=True)
    assert megabytes[-1] - megabytes[0] < 8 and len(set(descriptors)) == len(set(children)) == 1
