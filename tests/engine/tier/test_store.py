"""Copies between a cache on two cards and system memory."""

from types import SimpleNamespace

import pytest
import torch

from kodkod.engine.layers.interface import CachedTensors
from kodkod.engine.schedule.host_pages import CopyAction, PageCopy, PageKind
from kodkod.engine.tier import links
from kodkod.engine.tier.store import PageStore
from kodkod.protocol.types import Pools
from tests.virtual_gpu.faults import planted

pytestmark = pytest.mark.gpu(cards="tiny,tiny")

SAVE, LOAD, DROP = CopyAction


def store_of(*cached):
    return PageStore(SimpleNamespace(cached=lambda: cached, info=SimpleNamespace(pools=Pools(window=1))))


def refuse_pinning(monkeypatch):
    def empty(*size, pin_memory=False, allocate=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return allocate(*size, **options)

    monkeypatch.setattr(torch, "empty", empty)


@pytest.mark.parametrize("pinned", [True, False])
def test_rows_come_back_in_other_places_and_nothing_else_changes(monkeypatch, caplog, pinned):
    caplog.set_level("INFO")
    monkeypatch.setattr(links, "_BUFFER_BYTES", 100)  # so that runs of rows are cut
    if not pinned:
        refuse_pinning(monkeypatch)
    layouts = [("cuda:0", torch.int16, 20), ("cuda:1", torch.float32, 7), ("cpu", torch.uint8, 3)] * 3
    before = [torch.randint(100, (10, width)).to(dtype) for _, dtype, width in layouts]
    tensors = [x.to(device, copy=True) for x, (device, *_) in zip(before, layouts, strict=True)]
    pages, windows, slots = tuple(tensors[:3]), tuple(tensors[3:6]), tuple(tensors[6:])
    store = store_of(CachedTensors(pages, slots), CachedTensors(windows, windowed=True))
    assert store.sizes == [40 + 28 + 3] * 3
    moves = {PageKind.PAGE: {3: 9, 1: 5, 2: 6, 4: 7}, PageKind.WINDOW_PAGE: {2: 1}, PageKind.SNAPSHOT: {1: 10, 5: 2}}
    entries = list(enumerate((kind, *move) for kind in PageKind for move in moves[kind].items()))
    copies = [PageCopy(SAVE, kind, source, entry) for entry, (kind, source, _) in entries]
    copies += [PageCopy(LOAD, kind, target, entry) for entry, (kind, _, target) in entries]
    copies += [PageCopy(DROP, kind, 0, entry) for entry, (kind, *_) in entries]
    store.start(copies, len(copies))
    for index, (tensor, old) in enumerate(zip(tensors, before, strict=True)):
        expected, first = old.clone(), int(index // 3 == PageKind.SNAPSHOT)
        for source, target in moves[index // 3].items():
            expected[target - first] = old[source - first]
        assert torch.equal(tensor.cpu(), expected)
    assert not store._records and ("no memory can be pinned" in caplog.text) != pinned


@pytest.mark.gpu(virtual=True)
def test_a_copy_follows_the_step_that_wrote_its_page(monkeypatch):
    pages, rows = torch.zeros(4, 8, device="cuda:1"), torch.arange(4, device="cuda:1")
    store = store_of(CachedTensors((pages,)))

    def write_and_save(page):
        pages.index_fill_(0, rows[page : page + 1], page)
        store.start([PageCopy(SAVE, PageKind.PAGE, page, page)], page)

    write_and_save(1)
    write_and_save(2)
    assert store._records[2].view("float32").tolist() == [2] * 8
    monkeypatch.setattr(links.CardLink, "follow", lambda *_: None)
    with planted(), pytest.raises(RuntimeError, match="nothing orders"):
        write_and_save(3)
