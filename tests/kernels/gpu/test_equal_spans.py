"""Tuned products whose spans are not whole rounds, and differ in length."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.tuned import product
from kodkod.kernels.gpu.tuned.split_k import Spans
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.kernels.gpu.test_layers import EXL2, GPTQ, MCG, MUL1, exact, project
from tests.vectors import relative_error

pytestmark = WIDE


def backend():
    return triton_backend("tuned", dataclasses.replace(target(), chooser=Chooser(DEVICE, ["equal-spans"])))


@pytest.mark.parametrize("make", [GPTQ, MUL1, slow_if_virtual(EXL2), slow_if_virtual(MCG)])
def test_a_fused_product_is_right_and_its_rows_are_independent(make):
    """The depth is 21.5 trips, or 11 of EXL3's blocks, and no number of splits divides it."""
    torch.manual_seed(0)
    gate, up, down, x = make(1376, 128), make(1376, 128), make(128, 64), torch.randn(3, 1376).half()
    chosen = backend()
    gate_up, then = project(chosen, gate, up), project(chosen, down)
    assert gate_up.multiply(gate_up.start(x.to(DEVICE)))[1] == 6
    together, alone = (chosen.swiglu(gate_up.start(rows.to(DEVICE)), then).values()[0] for rows in (x, x[2:]))
    assert relative_error(together, exact(F.silu(exact(x, gate)) * exact(x, up), down)) < 3e-3
    assert torch.equal(together[2:], alone)


def test_spans_that_miss_a_trip_fail_their_check(monkeypatch):
    monkeypatch.setattr(product, "equal_spans", lambda *_: Spans(3, 7, 0, 64))
    with pytest.raises(ArithmeticError, match="its sums are off"):
        project(backend(), GPTQ(1376, 128))
