"""A real server whose ranks die, stall or run out of memory."""

import json
import signal

import pytest

from tests.engine.parallel.models import EXL2
from tests.server.running import events, serving, starting, wait_for

psutil = pytest.importorskip("psutil")
pytestmark = pytest.mark.slow

EXPECTED = json.loads((EXL2 / "expected.json").read_text())
FLAGS = EXL2, "--tensor-parallel", "--devices", "cpu,cpu,cpu", "--tensor-parallel-timeout", "5"
ENDLESS = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}

# The ranks import this at start-up. The one that finds the file `fault` removes it and does what it names.
SABOTAGE = """
import os, sys, time
if any(name in " ".join(sys.orig_argv) for name in {targets!r}):
    import torch
    from kodkod.checkpoint.reader import Checkpoint
    from kodkod.engine.layers.mlp import Mlp

    def sabotaged(function):
        def call(*arguments):
            try:
                fault = open({path!r}).read()
                os.remove({path!r})
            except OSError:
                return function(*arguments)
            time.sleep(1e6) if fault == "hang" else torch.empty(2**60, dtype=torch.uint8)
        return call

    Mlp.__call__, Checkpoint.read = sabotaged(Mlp.__call__), sabotaged(Checkpoint.read)
"""


def sabotage(folder, *targets):
    """The variables that arm it, and the file that sets it off."""
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(targets=targets, path=str(folder / "fault")))
    return {"PYTHONPATH": f"{folder}:{EXL2.parents[4]}"}, folder / "fault"


def ranks_of(server):
    return sorted(psutil.Process(server.process.pid).children(recursive=True), key=lambda process: process.pid)


def gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(running, processes))


def answers(server):
    reply = server.complete(prompt=EXPECTED["prompt_ids"], max_tokens=16, temperature=0)
    return reply["choices"][0]["text"] == EXPECTED["greedy_text"]


def error_of_a_stream(server, fault):
    with server.open_stream(**ENDLESS) as response:
        chunks = events(response)
        next(chunks)
        fault()
        return next(chunk for chunk in chunks if "error" in chunk)["error"]["message"]


def recovers(server, old):
    """The old ranks are gone before the model is loaded again."""
    assert gone(old)
    wait_for(lambda: server.http.get("/health").status_code == 200)
    return answers(server) and len(ranks_of(server)) == len(old)


@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (2, signal.SIGKILL, "Rank 2 (cpu) was killed"),
        (1, signal.SIGSEGV, "Rank 1 (cpu) ended with signal 11"),
        (1, signal.SIGSTOP, "Rank 1 (cpu) has stalled"),
        (0, signal.SIGKILL, "The engine's process was killed"),
        (0, signal.SIGSTOP, "The engine's process has stalled"),
    ],
)
def test_a_rank_that_dies_or_stalls(rank, number, cause):
    with serving(*FLAGS) as server:
        old = ranks_of(server)
        assert len(old) == 3 and answers(server)
        assert cause in error_of_a_stream(server, lambda: old[rank].send_signal(number))
        assert recovers(server, old)
        assert "Traceback" not in server.output()
        new = ranks_of(server)
    assert gone(new)


@pytest.mark.parametrize(
    ("target", "fault", "cause"),
    [
        ("rank_main", "hang", "made no progress for 5 s"),
        ("worker", "hang", "made no progress for 5 s"),
        ("rank_main", "memory", "(cpu) stopped: cpu ran out of memory. Close other programs"),
        ("worker", "memory", "cpu ran out of memory. Close other programs"),
    ],
)
def test_a_rank_that_lives_but_fails_in_a_step(tmp_path, target, fault, cause):
    variables, trigger = sabotage(tmp_path, target)
    (tmp_path / "armed").write_text(fault)
    with serving(*FLAGS, env=variables) as server:
        old = ranks_of(server)
        assert cause in error_of_a_stream(server, lambda: (tmp_path / "armed").rename(trigger))
        assert recovers(server, old)


def test_an_idle_rank_is_watched_too_and_a_stopped_one_is_not_left_behind():
    with serving(*FLAGS) as server:
        old = ranks_of(server)
        old[1].suspend()
        old[0].kill()
        server.expect("Restarting the engine")
        assert recovers(server, old)
        old = ranks_of(server)
        old[2].suspend()
        server.expect(r"Rank 2 \(cpu\) has stalled")
        assert recovers(server, old)
        old = ranks_of(server)
        old[1].suspend()
        server.process.kill()
        wait_for(lambda: gone(old))


def test_nothing_listens_beyond_loopback_and_unloading_ends_the_ranks():
    with serving(*FLAGS, "--disable-auth") as server:
        old = ranks_of(server)
        assert {link.laddr.ip.removeprefix("::ffff:") for rank in old for link in rank.net_connections()} == {
            "127.0.0.1"
        }
        assert server.http.post("/v1/model/unload").status_code == 200
        assert not any(rank.is_running() for rank in old)


@pytest.mark.parametrize(("target", "devices"), [("worker", "cpu"), ("rank_main", "cpu,cpu")])
def test_running_out_of_memory_at_start_leaves_the_server_up(tmp_path, target, devices):
    variables, trigger = sabotage(tmp_path, target)
    trigger.write_text("memory")
    flags = "--model-dir", EXL2.parent, "--devices", devices, "--tensor-parallel", "--disable-auth"
    with starting(EXL2.name, *flags, env=variables) as server:
        server.expect("(?s)ran out of memory while the model was loading.*Try it")
        refusal = server.post(prompt="Hello")
        assert refusal.status_code == server.http.get("/health").status_code == 503 and not ranks_of(server)
        assert "lower cache_size" in refusal.json()["error"]["message"]
        server.http.post("/v1/model/load", json={"model_name": EXL2.name, "cache_size": "auto", "max_seq_len": 64})
        assert answers(server) and server.http.get("/health").status_code == 200
