"""What a rank tells NCCL, and what it does when the first collectives fail. torch.distributed is a stand-in."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from kodkod.engine.parallel.collectives import ProcessGroup
from kodkod.errors import KodkodError

CPU = torch.device("cpu")


@pytest.fixture
def seen(monkeypatch):
    """The variables with which a group was made. The other rank of two behaves as it should."""
    variables = {}
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: variables.update(os.environ))
    monkeypatch.setattr(dist, "broadcast", lambda x, source: x.fill_(1))
    monkeypatch.setattr(dist, "all_reduce", lambda x: x.add_(1))
    monkeypatch.setattr(ProcessGroup, "gather", lambda self, x: torch.stack([x, x]))
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", lambda: None)
    return variables


@pytest.mark.parametrize(("rank", "handling"), [(0, "0"), (1, None)])
def test_nccl_is_set_up_for_graphs_until_the_group_closes(seen, monkeypatch, rank, handling):
    for name in ("NCCL_RUNTIME_CONNECT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", "0")
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    before = dict(os.environ)
    group = ProcessGroup("nccl", rank, 2, CPU)
    group.connect(None, "127.0.0.1")
    names = "NCCL_RUNTIME_CONNECT", "NCCL_GRAPH_MIXING_SUPPORT", "NCCL_GRAPH_REGISTER"
    at_a_capture = [os.environ.get(name) for name in names]
    group.close()
    assert [seen[name] for name in names] == at_a_capture == ["0", "1", "1"]
    assert seen.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == handling and dict(os.environ) == before


@pytest.mark.parametrize("lost", ["broadcast", "all_reduce"])
def test_a_collective_that_moves_nothing_is_found_at_once(seen, monkeypatch, lost):
    monkeypatch.setattr(dist, lost, lambda *_: None)
    with pytest.raises(KodkodError, match="exchange wrong data"):
        ProcessGroup("nccl", 1, 2, CPU).connect(None, "127.0.0.1")


def test_a_first_collective_that_hangs_can_be_interrupted(seen, monkeypatch):
    aborted, group = threading.Event(), ProcessGroup("nccl", 0, 2, CPU)

    def hang(*arguments):
        assert not aborted.is_set()
        threading.Thread(target=group.interrupt).start()
        assert aborted.wait(60)
        raise RuntimeError("NCCL communicator was aborted")

    monkeypatch.setattr(dist, "broadcast", hang)
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", aborted.set)
    group.interrupt()  # there is nothing to abort yet
    with pytest.raises(KodkodError, match="NCCL_P2P_DISABLE"):
        group.connect(None, "127.0.0.1")
