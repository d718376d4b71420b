"""The worker's own watch on its engine, counted in ticks."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from kodkod.engine.process import heartbeat, messages, worker
from kodkod.ipc.messages import Beat
from kodkod.protocol.types import EngineStats, LoadOptions

LOAD = EngineStats(1, 0, 3, 4)


class Ended(Exception):
    pass


def end(message):
    raise Ended(message)


def watch(monkeypatch, each_tick, ticks, on_cpu=False, **options):
    """Why the watch ended, after how many seconds, and its beats."""
    beats, slept = [], []

    def sleep(seconds):
        slept.append(seconds)
        if len(slept) > ticks:
            end("healthy")
        each_tick(watcher, len(slept))

    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(sleep=sleep))
    watcher = heartbeat.Heartbeat(SimpleNamespace(send=beats.append, die=end), LoadOptions(Path(), **options))
    watcher._thread = SimpleNamespace(is_alive=lambda: True)
    watcher.loaded(LOAD, on_cpu)
    with pytest.raises(Ended) as ended:
        watcher._run()
    return str(ended.value), sum(slept), beats


@pytest.mark.parametrize(
    ("options", "seconds", "silence"),
    [({}, 120, 120), ({"on_cpu": True}, 1800, 120), ({"on_cpu": True, "stall_timeout": 7}, 7, 7)],
)
def test_work_without_progress_ends_the_worker(monkeypatch, caplog, options, seconds, silence):
    cause, waited, beats = watch(monkeypatch, lambda watcher, _: watcher.work(LOAD), 10_000, **options)
    assert "stall_timeout" in cause and waited == seconds and set(beats) == {Beat(silence, "stall_timeout", LOAD)}
    assert "in watch" in caplog.text  # the main thread's stack


@pytest.mark.parametrize(("options", "seconds"), [({}, 600), ({"on_cpu": True}, 1800), ({"stall_timeout": 7}, 7)])
def test_ranks_that_are_given_more_time_get_it(monkeypatch, options, seconds):
    monkeypatch.setattr(heartbeat.threading.Thread, "start", lambda _: None)
    ranks = {"tensor_parallel": True, "tensor_parallel_timeout": 300}
    assert watch(monkeypatch, lambda watcher, _: watcher.work(LOAD), 10_000, **ranks, **options)[1] == seconds


@pytest.mark.parametrize("state", ["idle", "slow", "idle between ticks"])
def test_rest_and_slow_progress_are_no_stall(monkeypatch, state):
    def each_tick(watcher, tick):
        if state != "idle":
            if tick % 3 == 0:
                watcher.progress() if state == "slow" else watcher.rest(LOAD)
            watcher.work(LOAD)

    assert watch(monkeypatch, each_tick, 100, stall_timeout=1)[0] == "healthy"


@pytest.mark.parametrize("computes", [False, True])
def test_a_flood_of_commands_stops_no_step_and_only_a_forward_pass_is_progress(computes):
    log = []

    def step():
        engine.passes += computes
        log.append("step")
        return [] if log.count("step") < 3 else end("done")

    def cancel(_):
        assert len(log) < 100, "the engine never steps"
        log.append("cancel")

    engine = SimpleNamespace(busy=True, passes=0, stats=lambda: LOAD, step=step, cancel=cancel)
    link = SimpleNamespace(commands=SimpleNamespace(qsize=lambda: 2, get=lambda: messages.Cancel((1,))))
    watcher = SimpleNamespace(work=lambda _: None, progress=lambda: log.append("progress"))
    with pytest.raises(Ended):
        worker._serve(SimpleNamespace(engine=engine), link, watcher)
    assert log.count("cancel") == 6 and log.count("progress") == 2 * computes
