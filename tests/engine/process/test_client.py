"""The client, with real worker processes."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kodkod.engine.process.client import EngineClient
from kodkod.errors import KodkodError
from kodkod.protocol.types import Failed, Finished, LoadOptions, Output, Request
from tests import tiny
from tests.engine.process.workers import PATIENCE
from tests.engine.scripted import GREEDY

EXPECTED = json.loads((tiny.TOKENIZER / "expected.json").read_text())
OPTIONS = LoadOptions(tiny.TOKENIZER, devices=("cpu",), max_batch_size=2)


@pytest.fixture(scope="module")
def client(wait):
    client = wait(EngineClient.start(OPTIONS))
    yield client
    wait(client.close())


def request(client, max_tokens=16, **fields):
    return Request(client.next_id(), tuple(EXPECTED["prompt_ids"]), max_tokens, GREEDY, ignore_eos=True, **fields)


async def collect(events):
    return [event async for event in events]


def text_of(events, key):
    return "".join(event.text for event in events if event.id == key and isinstance(event, Output))


def test_merged_and_concurrent_streams(wait, client):
    first, second, third = (request(client) for _ in range(3))
    bad = Request(client.next_id(), ())

    async def both():
        return await asyncio.gather(collect(client.generate([first, bad, second])), collect(client.generate([third])))

    merged, single = wait(both())
    assert text_of(merged, first.id) == text_of(merged, second.id) == EXPECTED["greedy_text"]
    assert text_of(single, third.id) == EXPECTED["greedy_text"]
    ends = {event.id: type(event) for event in merged if not isinstance(event, Output)}
    assert ends == {first.id: Finished, bad.id: Failed, second.id: Finished}
    assert client.info.max_seq_len == 2048


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_abandoning_a_stream_frees_everything(wait, client, how):
    async def scenario():
        events = client.generate([request(client, None) for _ in range(3)])
        await anext(events)
        during = await client.stats()
        if how == "close":
            await events.aclose()
        else:
            task = asyncio.create_task(collect(events))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        return during, await client.stats()

    during, after = wait(scenario())
    assert (during.running, during.waiting) == (2, 1) and during.free_pages < during.total_pages
    assert (after.running, after.waiting, after.free_pages) == (0, 0, after.total_pages)


def test_a_stream_that_is_not_read_holds_up_no_other(wait, client):
    async def scenario():
        async with contextlib.aclosing(client.generate([request(client, 100, logprobs=384)])) as unread:
            await anext(unread)
            await collect(client.generate([request(client, 110)]))
            assert (await client.stats()).running == 0
            return await collect(unread)

    assert wait(scenario())[-1].completion_tokens == 100


def test_a_worker_from_start_to_death(wait, processes, tmp_path, monkeypatch, caplog, capfd):
    """One scenario, since each worker costs an import of torch."""
    (tmp_path / "sitecustomize.py").write_text("print('stray words', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    ticks = []

    async def scenario():
        options = LoadOptions(tiny.TOKENIZER, gpu_split=(1.0,))
        client = await EngineClient.start(options, lambda done, total: ticks.append(done / total))
        processes[0].send_signal(signal.SIGINT)
        events = client.generate([request(client, None)])
        await anext(events)
        assert client.alive
        processes[0].kill()
        last = (await collect(events))[-1]
        cause = await client.wait_dead()
        assert last == Failed(last.id, cause) and "was killed" in cause and not client.alive
        assert await collect(client.generate([Request(99, (1,))])) == [Failed(99, cause)]
        with pytest.raises(KodkodError, match="was killed"):
            await client.stats()
        await client.close()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    wait(scenario())
    assert ticks == sorted(ticks) and ticks[-1] == 1
    assert ("kodkod.engine.devices.budgets", logging.WARNING) in [record[:2] for record in caplog.record_tuples]
    printed = capfd.readouterr()
    assert "stray words" in printed.err and not printed.out


def test_a_refused_model_raises_the_workers_message(wait, processes, tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(KodkodError, match=r"model\.gguf is cut short"):
        wait(EngineClient.start(LoadOptions(tmp_path)))
    assert processes[0].returncode is not None


@pytest.mark.parametrize("how", ["kill", "cancel"])
def test_a_load_that_is_cut_short_leaves_no_process(wait, processes, how):
    async def scenario():
        task = asyncio.create_task(EngineClient.start(OPTIONS))
        while not processes:
            await asyncio.sleep(0)
        processes[0].kill() if how == "kill" else task.cancel()
        await asyncio.wait([task])
        return task

    task = wait(scenario())
    assert task.cancelled() if how == "cancel" else "killed while loading" in str(task.exception())
    assert processes[0].returncode is not None


def test_the_worker_ends_with_its_parent_which_never_imports_torch():
    program = f"""
import asyncio, os, pathlib, sys
from kodkod.engine.process.client import EngineClient
from kodkod.protocol.types import LoadOptions
import kodkod.engine.schedule.scheduler, kodkod.text.tokenizer

async def main():
    asyncio.create_task(EngineClient.start(LoadOptions(pathlib.Path({str(tiny.TOKENIZER)!r}))))
    await asyncio.sleep(0.5)
    os._exit(7 if "torch" in sys.modules else 0)

asyncio.run(main())
"""
    # The worker inherits stderr, so this returns only once the worker is gone too.
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE, env=environment)
    assert (result.returncode, result.stderr) == (0, b"")


def test_closing_fails_open_requests(wait, processes):
    async def scenario():
        client = await EngineClient.start(OPTIONS)
        events = client.generate([request(client, None)])
        await anext(events)
        await client.close("It was idle.")
        await client.close()
        assert not client.alive
        return (await collect(events))[-1]

    assert wait(scenario()).message == "It was idle."
    assert processes[0].returncode == 0


@pytest.mark.slow
def test_a_change_of_adapters_that_is_never_answered_ends_the_worker(wait, tmp_path, monkeypatch):
    client = wait(EngineClient.start(LoadOptions(tiny.dense(tmp_path), devices=("cpu",))))
    monkeypatch.setattr(client, "_slow_work", 0.5)
    monkeypatch.setattr(client, "_send", lambda _: None)
    with pytest.raises(KodkodError, match="makes no progress"):
        wait(client.set_adapters(()))
    assert not client.alive
