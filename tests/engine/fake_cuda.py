"""Enough of torch.cuda for `CudaRecorder`. Each graph is a tape, which refuses to let the host read a tensor."""

import contextlib

import torch

from kodkod.engine.graphs import Tape


class _Stream(contextlib.nullcontext):
    def synchronize(self):
        pass


def fake_cuda(monkeypatch):
    """Returns a list that gains a word for each thing that is done."""
    done = []

    class Graph(Tape):
        def replay(self):
            done.append("graph")
            super().replay()

    @contextlib.contextmanager
    def capture(graph, *others, **options):
        done.append("begin")
        with graph:
            yield
        done.append("end")

    for name in ("Stream", "stream", "device", "synchronize", "graph_pool_handle", "current_device"):
        monkeypatch.setattr(torch.cuda, name, _Stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    for name, word in (("_cuda_clearCublasWorkspaces", "workspaces"), ("_cuda_endAllocateToPool", "pool")):
        monkeypatch.setattr(torch._C, name, lambda *_, word=word: done.append(word), raising=False)
    return done
