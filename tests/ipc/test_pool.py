import os

import pytest

from kodkod.ipc.pool import Fault, Pool, PoolCall

PID = PoolCall("os:getpid")


def faulty(name, *arguments, family=""):
    return PoolCall(f"tests.ipc.faults:{name}", arguments, family)


def is_gone(pid):
    return not os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize(
    ("name", "kind", "reason", "log"),
    [
        ("raise_wrapped", "raised", "CUDA error: an illegal access", "in raise_wrapped"),
        ("crash", "died", "its process was killed by signal 11 (Segmentation fault)", "in crash"),
        ("leave", "died", "its process exited with status 3", "last words"),
    ],
)
def test_a_child_is_kept_until_a_call_goes_wrong(name, kind, reason, log):
    with Pool(1, 60, os.environ) as pool:
        first, second, fault, third = (result for _, result in pool.run([PID, PID, faulty(name), PID]))
        assert first == second != third and is_gone(first)
    assert (fault.kind, fault.reason) == (kind, reason) and log in fault.log
    assert is_gone(third)


def test_hanging_calls_are_ended_and_then_their_family_is_given_up():
    calls = [*[faulty("hang", family="bad")] * 3, faulty("hang", family="other")]
    with Pool(1, 0.2, os.environ) as pool:
        assert [fault.kind for _, fault in pool.run(calls)] == ["hung", "hung", "dropped", "hung"]


def test_calls_run_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with Pool(2, 60, os.environ) as pool:
        results = dict(pool.run([faulty("meet", tmp_path / "pipe", mode) for mode in "rw"]))
    assert not any(isinstance(result, Fault) for result in results.values())


def test_leaving_early_ends_a_busy_child():
    with Pool(2, 60, os.environ) as pool:
        pid = pool.call(PID)
        assert next(pool.run([faulty("hang"), PID]))[0] == 1
    assert is_gone(pid)
