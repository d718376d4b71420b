"""Where the kernel tests run: on a GPU if there is one, else in Triton's interpreter."""

import itertools
import random

import pytest
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def slow_if_interpreted(*values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (DEVICE.type == "cpu"))


def shuffle_programs(monkeypatch):
    """From now on, the interpreter runs the programs of each launch in a random order."""
    from triton.runtime import interpreter

    builder, order = interpreter.InterpreterBuilder, []
    set_dim, set_index = builder.set_grid_dim, builder.set_grid_idx

    def shuffle(self, *grid):
        set_dim(self, *grid)
        order[:] = itertools.product(*map(range, grid))
        random.Random(len(order)).shuffle(order)

    monkeypatch.setattr(builder, "set_grid_dim", shuffle)
    monkeypatch.setattr(builder, "set_grid_idx", lambda self, *_: set_index(self, *order.pop()))
