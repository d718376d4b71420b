"""Events between streams."""

import pytest
import torch

from tests.virtual_gpu.faults import planted

pytestmark = pytest.mark.gpu(cards="tiny", virtual=True)


def test_a_stream_follows_what_came_before_an_event_and_nothing_later() -> None:
    early, first, second = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    event = torch.cuda.current_stream().record_event()
    late = torch.ones(4, device="cuda")
    first.wait_event(event)
    second.wait_event(first.record_event())
    with torch.cuda.stream(second):
        early.add_(1)
        with planted(), pytest.raises(RuntimeError, match="nothing orders"):
            late.add_(1)


def test_the_host_waits_for_what_a_stream_follows() -> None:
    x, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    host = torch.zeros(4, pin_memory=True).copy_(x, non_blocking=True)
    before = other.record_event()
    other.wait_event(torch.cuda.current_stream().record_event())
    before.synchronize()
    assert host.isnan().all()
    other.synchronize()
    assert (host == 1).all()


@pytest.mark.parametrize("copy_first", [False, True])
@pytest.mark.parametrize("upload", [False, True])
def test_a_copy_of_one_page_races_only_with_work_that_changes_that_page(upload: bool, copy_first: bool) -> None:
    pages, side = torch.zeros(4, 8, device="cuda"), torch.cuda.Stream()
    host, rows = torch.zeros(4, 8, pin_memory=True), torch.arange(4, device="cuda")

    def copy(page: int) -> None:
        with torch.cuda.stream(side):
            target, source = (pages, host) if upload else (host, pages)
            target[page].copy_(source[page], non_blocking=True)

    def write(page: int) -> None:
        pages.index_fill_(0, rows[page : page + 1], 7)

    torch.cuda.synchronize()
    copy(0)
    first, second = (copy, write) if copy_first else (write, copy)
    first(1)
    second(2)
    with planted(), pytest.raises(RuntimeError, match="nothing orders"):
        second(1)
