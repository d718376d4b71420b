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
