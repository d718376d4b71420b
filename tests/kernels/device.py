"""Where the kernel tests run: on a GPU if there is one, else in Triton's interpreter."""

import pytest
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def slow_if_interpreted(*values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (DEVICE.type == "cpu"))
