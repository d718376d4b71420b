"""Where tests of the Triton kernels run: on a GPU if there is one, else on a virtual one."""

import contextlib

import pytest
import torch

from benchmarks.ahead_of_time import recording, target_of
from benchmarks.tracing import pretending
from kodkod.kernels.gpu.runtime.launch import Target

DEVICE = torch.device("cuda:0")
VIRTUAL = not torch.cuda.is_available()  # virtual cards are there only during a test
WIDE = [pytest.mark.gpu, pytest.mark.wide]
SLOW_IF_VIRTUAL = [*WIDE, *[pytest.mark.slow] * VIRTUAL]


def wide(*values):
    return pytest.param(*values, marks=WIDE)


def slow_if_virtual(*values):
    return pytest.param(*values, marks=SLOW_IF_VIRTUAL)


def marked(marks):
    def decorate(test):
        for mark in marks:
            test = mark(test)
        return test

    return decorate


def target(tuning=None):
    return Target.of(DEVICE, tuning)


@contextlib.contextmanager
def unlaunched():
    """The CPU passes for an RTX 3090 whose kernels are never compiled or run, for tests of memory alone."""
    with pretending(target_of(86)), recording() as launches:
        yield launches
