"""A dependent launch gives torch's values if it waits where it must, and each way of not doing so is found."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from tests.virtual_gpu.cuda import driver
from tests.virtual_gpu.faults import Hazard, planted
from tests.virtual_gpu.self_tests import dependent_kernels as kernels

pytestmark = [pytest.mark.wide, pytest.mark.gpu(cards="h100", virtual=True)]


@pytest.fixture
def tensors():
    made = [torch.randn(256, device="cuda") for _ in range(5)]
    torch.cuda.synchronize()
    return made


@contextlib.contextmanager
def finding(problem):
    with planted(), pytest.raises(Hazard, match=f"(?m)^{problem} in "):
        yield


@contextlib.contextmanager
def edited(pattern, replacement):
    read = driver.read_ptx
    kernels.add.device_caches.clear()
    with mock.patch.object(driver, "read_ptx", lambda facts: re.sub(pattern, replacement, read(facts))):
        yield
    kernels.add.device_caches.clear()


def add(early, late, out, release_first=False, dependent=True):
    kernels.add[(2,)](early, late, out, release_first, 128, launch_pdl=dependent)


def test_a_chain_that_reads_its_weights_early(tensors):
    weights, x, y, *_ = tensors
    expected = (weights + (weights + (weights + x))).cpu()
    for source, target in ((x, y), (y, x), (x, y)):
        add(weights, source, target)
    assert torch.equal(y.cpu(), expected)


def test_an_input_read_before_the_wait(tensors):
    weights, x, y, z, _ = tensors
    add(weights, x, y)
    add(y, weights, z, dependent=False)
    with finding("early"):
        add(z, weights, x)


def test_no_wait(tensors):
    weights, x, y, z, _ = tensors
    add(weights, x, y)
    with edited(r"griddepcontrol\.wait\s*;", ""), finding("early"):
        add(weights, y, z)


def test_a_write_to_what_the_launch_before_reads(tensors):
    weights, x, y, z, _ = tensors
    add(weights, x, y)
    kernels.clear_then_wait[(1,)](z, 256, launch_pdl=True)
    add(weights, x, y)
    with finding("early"):
        kernels.clear_then_wait[(1,)](x, 256, launch_pdl=True)


def test_a_non_coherent_load_after_the_wait(tensors):
    weights, x, y, z, _ = tensors
    with edited(r"ld\.global", "ld.global.nc"):
        add(weights, x, y)
        with finding("stale"):
            add(weights, y, z)


@pytest.mark.parametrize("release_first", [False, True])
def test_a_launch_that_releases_before_it_waits_leaves_two_under_way(tensors, release_first):
    weights, x, y, z, last = tensors
    add(weights, x, y)
    add(weights, y, z, release_first)
    with finding("early") if release_first else contextlib.nullcontext():
        add(y, z, last)


def test_a_graph_that_reads_torchs_result_early(tensors):
    weights, x, y, z, _ = tensors
    add(weights, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.neg(x, out=y)
        add(y, weights, z)
    with finding("early"):
        graph.replay()


def test_a_prefetch_may_meet_a_write_but_not_leave_its_tensor(tensors):
    weights, x, y, *_ = tensors
    add(weights, x, y)
    kernels.prefetch[(1,)](y, 256, launch_pdl=True)
    with finding("outside"):
        kernels.prefetch[(1,)](y[:255], 256, launch_pdl=True)
