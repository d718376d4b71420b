"""Choosing a backend: the self-checks at load, and stepping down when a kernel fails them."""

import errno
import logging

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.kernels import dispatch
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu import fused_ops
from kodkod.kernels.gpu.attention import TritonAttention
from kodkod.kernels.gpu.portable.matmul import PortableMatrices
from kodkod.kernels.gpu.tuned.grouped import TunedGrouped
from kodkod.kernels.ops.attention import AttentionSpec, Rotary
from kodkod.kernels.ops.projection import Identity, Ready, Residual, RmsNorm
from tests.kernels.device import DEVICE, WIDE
from tests.vectors import Vector, relative_error

pytestmark = WIDE
VECTOR = Vector.open("exl2/b4_single_group")


@pytest.fixture
def weights(tmp_path):
    return VECTOR.stored(tmp_path).read(DEVICE)


def assert_right(linear):
    x, expected, tolerance = VECTOR.product(2)
    assert relative_error(linear(x.to(DEVICE)), expected) < tolerance


def spoil(monkeypatch, matrix, fault):
    multiply = matrix.multiply

    def spoiled(self, input_buffers, sums, epilogue):
        multiply(self, input_buffers, sums, epilogue)
        sums.copy_(fault(sums))

    monkeypatch.setattr(matrix, "multiply", spoiled)


def one_column_off(sums):
    sums[0, :, 5] += 0.05 * sums.abs().max()
    return sums


def no_compiler(_):
    raise RuntimeError("ptxas fatal: unknown target\nand a long listing")


def test_sound_kernels_stay_tuned_and_are_tried_once(weights, monkeypatch, caplog):
    kernels = Kernels(DEVICE, "auto")
    assert_right(kernels.linear(weights))
    spoil(monkeypatch, TunedGrouped, no_compiler)
    kernels.linear(weights)
    assert (kernels.describe(), caplog.text) == ("tuned", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (one_column_off, "its result is off by"),
        (lambda sums: sums * torch.nan if sums.shape[1] > 8 else sums, "off by nan%"),
        (no_compiler, "ptxas fatal: unknown target. Using"),
    ],
)
def test_a_faulty_tuned_kernel_gives_way_to_the_portable_one(weights, fault, cause, monkeypatch, caplog):
    spoil(monkeypatch, TunedGrouped, fault)
    kernels = Kernels(DEVICE, "auto")
    assert_right(kernels.linear(weights))
    assert kernels.describe() == "portable"
    (record,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "tuned EXL2 4-bit matrix product failed" in record.message and cause in record.message


def test_the_reference_is_the_last_resort(weights, monkeypatch, caplog):
    for matrix in (TunedGrouped, PortableMatrices):
        spoil(monkeypatch, matrix, one_column_off)
    kernels = Kernels(DEVICE, "auto")
    assert_right(kernels.linear(weights))
    assert (kernels.describe(), kernels.capturable) == ("reference", False)
    assert "Using the reference one instead" in caplog.text


def test_a_backend_asked_for_by_name_is_refused_rather_than_replaced(weights, monkeypatch):
    spoil(monkeypatch, TunedGrouped, one_column_off)
    with pytest.raises(KodkodError, match="Use --kernels auto"):
        Kernels(DEVICE, "tuned").linear(weights)


def test_a_fault_that_kills_the_device_says_how_to_start_again(weights, monkeypatch):
    spoil(monkeypatch, TunedGrouped, no_compiler)
    monkeypatch.setattr(dispatch, "_device_survived", lambda device: False)
    with pytest.raises(KodkodError, match="Start again with --kernels portable"):
        Kernels(DEVICE, "auto").linear(weights)


def test_faulty_attention_steps_down(monkeypatch, caplog):
    decode = TritonAttention._decode

    def lose_the_tuned_result(self, queries, step, key_means, input_buffers):
        decode(self, queries, step, key_means, input_buffers)
        input_buffers[0].out[: step.decodes] *= 1.2 if self._tuned else 1

    monkeypatch.setattr(TritonAttention, "_decode", lose_the_tuned_result)
    kernels, angles = Kernels(DEVICE, "auto"), torch.zeros(1, 16, device=DEVICE)
    kernels.attention(AttentionSpec(1, 1, 32, 0.2, None, 4, 4, 64), 1, Rotary(angles, angles), None)
    assert kernels.describe() == "portable" and "tuned attention failed" in caplog.text


@pytest.mark.parametrize("spoiled", [False, True])
def test_norm_and_swiglu(spoiled, monkeypatch):
    if spoiled:
        monkeypatch.setattr(fused_ops, "swiglu", lambda gate_up, then, *_, fuse: then.start(gate_up.values()[0]))
        monkeypatch.setattr(fused_ops, "add_norm", lambda before, delta, *_, fuse: (before, delta))
    kernels = Kernels(DEVICE, "auto")
    residual, delta, weight = (torch.randn(size, device=DEVICE) for size in [(2, 1100), (2, 1100), 1100])
    after, product = kernels.add_norm(Residual(residual), Ready((delta.half(),)), RmsNorm.of(weight, 1e-5), Identity())
    total, (normed,) = after.total, product.values()
    assert torch.equal(total, residual + delta.half())
    assert relative_error(normed, torch.nn.functional.rms_norm(total, [1100], weight, 1e-5)) < 1e-3
    gate, up = (residual * 300).half(), (delta * 300).half()
    expected = (torch.nn.functional.silu(gate.float()) * up).clamp(-65504, 65504)
    assert relative_error(kernels.swiglu(Ready((gate, up)), Identity()).values()[0], expected) < 1e-3
    assert kernels.describe() == ("reference" if spoiled else "tuned")


def test_a_cache_that_takes_no_new_kernel_is_not_blamed_on_the_card(weights, monkeypatch, tmp_path, caplog):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    kernels = Kernels(DEVICE, "auto")
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    for matrix in (TunedGrouped, PortableMatrices):
        monkeypatch.setattr(matrix, "multiply", read_only)
    assert_right(kernels.linear(weights))
    assert "Set TRITON_CACHE_DIR" in caplog.text and "report this" not in caplog.text
