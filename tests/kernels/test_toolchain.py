"""The kernels of a CPU, and of a GPU on which Triton cannot start."""

import tempfile
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.driver import DriverConfig

from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu.runtime import toolchain
from kodkod.kernels.gpu.runtime.toolchain import triton_obstacle
from kodkod.kernels.ops.projection import OnlyMatrix
from kodkod.kernels.ops.tuning import Tuning

CPU = torch.device("cpu")


def test_a_cpu_gets_its_own_kernels_and_never_tritons():
    assert Kernels(CPU, "auto").on_cpu_backend and not Kernels(CPU, "reference").on_cpu_backend
    with pytest.raises(KodkodError, match="NVIDIA GPU"):
        Kernels(CPU, "tuned")


def test_a_gpu_without_a_compiler_or_headers_is_told_what_to_install(monkeypatch, tmp_path, caplog):
    gpu = torch.device("cuda:0")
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
def test_a_triton_that_cannot_start_is_noticed_before_any_self_check(broken, advice, monkeypatch, tmp_path, caplog):
    """Triton's own start-up fails here, as it would in a container with a read-only root."""
    (nowhere := tmp_path / "file").touch()
    monkeypatch.setattr(triton.runtime, "driver", DriverConfig())
    monkeypatch.setattr(CudaDriver, "is_active", lambda: True)
    monkeypatch.setattr(toolchain, "c_compiler", lambda: "cc")
    monkeypatch.setattr(toolchain, "python_headers", lambda: tmp_path)
    monkeypatch.setattr("triton.backends.nvidia.driver.libcuda_dirs", lambda: [str(tmp_path)])
    monkeypatch.setattr("triton.backends.nvidia.driver.library_dirs", list)  # which would remember that
    monkeypatch.setattr(triton.knobs.build, "impl", mock.Mock(side_effect=RuntimeError("it does not link")))
    monkeypatch.setenv("TRITON_CACHE_DIR", str((nowhere if broken == "cache" else tmp_path) / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(nowhere if broken == "scratch" else tmp_path))
    assert not Kernels(torch.device("cuda:0"), "auto", tuning=Tuning()).costs.fused
    assert advice in caplog.text


@pytest.mark.parametrize("shape", [(576, 192), (2560, 960)])
def test_on_a_cpu_a_row_does_not_depend_on_the_others(shape):
    torch.manual_seed(0)
    linear = OnlyMatrix(Kernels(CPU, "reference").dense([torch.randn(shape[::-1])], [None]))
    x = torch.randn(70, shape[0])
    together = linear(x)
    assert all(torch.equal(linear(x[3 : 3 + rows]), together[3 : 3 + rows]) for rows in (1, 2, 3, 8, 17))
