"""Choosing a tier: the trials at load, and stepping down when a kernel fails them."""

import errno
import logging
import tempfile

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.driver import DriverConfig

from kodkod.errors import KodkodError
from kodkod.kernels import junctions, tiers, toolchain
from kodkod.kernels.paged import AttentionSpec, Rotary
from kodkod.kernels.portable.matmul import PortableMatrices
from kodkod.kernels.projection import Identity, OnlyMatrix, Ready, Residual, RmsNorm
from kodkod.kernels.slab_attention import SlabAttention
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.toolchain import triton_obstacle
from kodkod.kernels.tuned.grouped import TunedGrouped
from kodkod.kernels.tuning import Tuning
from tests.kernels.device import DEVICE
from tests.vectors import Vector, relative_error

CPU = torch.device("cpu")
VECTOR = Vector.open("exl2/b4_single_group")


@pytest.fixture
def weights(tmp_path):
    return VECTOR.stored(tmp_path).read(DEVICE)


def assert_right(linear):
    x, expected, tolerance = VECTOR.product(2)
    assert relative_error(linear(x.to(DEVICE)), expected) < tolerance


def spoil(monkeypatch, matrix, fault):
    multiply = matrix.multiply

    def spoiled(self, inlets, sums, tail):
        multiply(self, inlets, sums, tail)
        sums.copy_(fault(sums))

    monkeypatch.setattr(matrix, "multiply", spoiled)


def one_column_off(sums):
    sums[0, :, 5] += 0.05 * sums.abs().max()
    return sums


def no_compiler(_):
    raise RuntimeError("ptxas fatal: unknown target\nand a long listing")


def test_sound_kernels_stay_tuned_and_are_tried_once(weights, monkeypatch, caplog):
    kernels = Kernels(DEVICE, "auto", trials=True)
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
    kernels = Kernels(DEVICE, "auto", trials=True)
    assert_right(kernels.linear(weights))
    assert kernels.describe() == "portable"
    (record,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "tuned EXL2 4-bit matrix product failed" in record.message and cause in record.message


def test_the_reference_is_the_last_resort(weights, monkeypatch, caplog):
    for matrix in (TunedGrouped, PortableMatrices):
        spoil(monkeypatch, matrix, one_column_off)
    kernels = Kernels(DEVICE, "auto", trials=True)
    assert_right(kernels.linear(weights))
    assert (kernels.describe(), kernels.capturable) == ("reference", False)
    assert "Using the reference one instead" in caplog.text


def test_a_tier_asked_for_by_name_is_refused_rather_than_replaced(weights, monkeypatch):
    spoil(monkeypatch, TunedGrouped, one_column_off)
    with pytest.raises(KodkodError, match="Use --kernels auto"):
        Kernels(DEVICE, "tuned", trials=True).linear(weights)


def test_a_fault_that_kills_the_device_says_how_to_start_again(weights, monkeypatch):
    spoil(monkeypatch, TunedGrouped, no_compiler)
    monkeypatch.setattr(tiers, "_device_survived", lambda device: False)
    with pytest.raises(KodkodError, match="Start again with --kernels portable"):
        Kernels(DEVICE, "auto", trials=True).linear(weights)


def test_faulty_attention_steps_down(monkeypatch, caplog):
    decode = SlabAttention._decode

    def lose_the_tuned_result(self, queries, step, centres, inlets):
        decode(self, queries, step, centres, inlets)
        inlets[0].out[: step.decodes] *= 1.2 if self._tuned else 1

    monkeypatch.setattr(SlabAttention, "_decode", lose_the_tuned_result)
    kernels, angles = Kernels(DEVICE, "auto", trials=True), torch.zeros(1, 16, device=DEVICE)
    kernels.attention(AttentionSpec(1, 1, 32, 0.2, None, 4, 4, 64), 1, Rotary(angles, angles), None)
    assert kernels.describe() == "portable" and "tuned attention failed" in caplog.text


@pytest.mark.parametrize("spoiled", [False, True])
def test_norm_and_swiglu(spoiled, monkeypatch):
    if spoiled:
        monkeypatch.setattr(junctions, "swiglu", lambda gate_up, then, *_, tails: then.start(gate_up.values()[0]))
        monkeypatch.setattr(junctions, "add_norm", lambda before, delta, *_, tails: (before, delta))
    kernels = Kernels(DEVICE, "auto", trials=True)
    residual, delta, weight = (torch.randn(size, device=DEVICE) for size in [(2, 1100), (2, 1100), 1100])
    after, product = kernels.add_norm(Residual(residual), Ready((delta.half(),)), RmsNorm.of(weight, 1e-5), Identity())
    total, (normed,) = after.total, product.values()
    assert torch.equal(total, residual + delta.half())
    assert relative_error(normed, torch.nn.functional.rms_norm(total, [1100], weight, 1e-5)) < 1e-3
    gate, up = (residual * 300).half(), (delta * 300).half()
    expected = (torch.nn.functional.silu(gate.float()) * up).clamp(-65504, 65504)
    assert relative_error(kernels.swiglu(Ready((gate, up)), Identity()).values()[0], expected) < 1e-3
    assert kernels.describe() == ("reference" if spoiled else "tuned")


def test_a_cpu_gets_its_own_kernels_unless_it_asks_to_interpret(monkeypatch):
    assert Kernels(CPU, "auto").native and not Kernels(CPU, "reference").native
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    with pytest.raises(KodkodError, match="TRITON_INTERPRET=1"):
        Kernels(CPU, "tuned")


def test_a_gpu_without_a_compiler_or_headers_is_told_what_to_install(monkeypatch, tmp_path, caplog):
    gpu = torch.device("cuda:0")
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert Kernels(gpu, "auto", tuning=Tuning()).describe() == "reference" and "needs a C compiler" in caplog.text
    (tmp_path / "gcc").touch(0o755)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    assert "python3-dev" in triton_obstacle(gpu)
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(toolchain, "start_driver", lambda: None)
    assert triton_obstacle(gpu) is None


@pytest.mark.parametrize(
    ("broken", "advice"),
    [("cache", "Set TRITON_CACHE_DIR"), ("scratch", "Set TMPDIR"), ("libcuda", "set TRITON_LIBCUDA_PATH")],
)
def test_a_triton_that_cannot_start_is_noticed_before_any_trial(broken, advice, monkeypatch, tmp_path, caplog):
    """Triton's own start-up fails here, as it would in a container with a read-only root."""
    (nowhere := tmp_path / "file").touch()
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(triton.runtime, "driver", DriverConfig())
    monkeypatch.setattr(CudaDriver, "is_active", lambda: True)
    monkeypatch.setattr(toolchain, "c_compiler", lambda: "cc")
    monkeypatch.setattr(toolchain, "python_headers", lambda: tmp_path)
    monkeypatch.setattr("triton.backends.nvidia.driver.libcuda_dirs", lambda: [str(tmp_path)])
    monkeypatch.setattr("triton.backends.nvidia.driver.library_dirs", list)  # which would remember that
    monkeypatch.setattr(triton.knobs.build, "impl", lambda name, *_: no_compiler(name))
    monkeypatch.setenv("TRITON_CACHE_DIR", str((nowhere if broken == "cache" else tmp_path) / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(nowhere if broken == "scratch" else tmp_path))
    assert not Kernels(torch.device("cuda:0"), "auto", tuning=Tuning()).costs.fused
    assert advice in caplog.text


def test_a_cache_that_takes_no_new_kernel_is_not_blamed_on_the_card(weights, monkeypatch, tmp_path, caplog):
    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    kernels = Kernels(DEVICE, "auto", trials=True)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    for matrix in (TunedGrouped, PortableMatrices):
        monkeypatch.setattr(matrix, "multiply", read_only)
    assert_right(kernels.linear(weights))
    assert "Set TRITON_CACHE_DIR" in caplog.text and "report this" not in caplog.text


@pytest.mark.parametrize("shape", [(576, 192), (2560, 960)])
def test_on_a_cpu_a_row_does_not_depend_on_the_others(shape):
    torch.manual_seed(0)
    linear = OnlyMatrix(Kernels(CPU, "reference").dense([torch.randn(shape[::-1])], [None]))
    x = torch.randn(70, shape[0])
    together = linear(x)
    assert all(torch.equal(linear(x[3 : 3 + rows]), together[3 : 3 + rows]) for rows in (1, 2, 3, 8, 17))
