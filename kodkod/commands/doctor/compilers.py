"""Judges Triton and what it compiles with. Without a GPU, none of it is needed to serve."""

import os
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from kodkod.commands.doctor.environment import release, update_driver
from kodkod.commands.doctor.facts import Card, Driver, Triton
from kodkod.commands.doctor.findings import ENVIRONMENT, Finding
from kodkod.ipc.pool import Fault
from kodkod.kernels.gpu.runtime import toolchain

_finding = partial(Finding, ENVIRONMENT)


def judge_toolchain(triton: Triton | Fault | None, gpu: bool, limit: float) -> list[Finding]:
    """If any of these fails, no Triton kernel can run on a GPU."""
    findings = [_judge_triton(triton), _judge_compiler(limit), _judge_headers()]
    if isinstance(triton, Triton):
        findings += [_judge_libcuda(triton.libcuda), _judge_cache(triton.cache)]
    if gpu:
        return findings
    return [
        replace(found, status="skip", detail=f"{found.detail} (needed only with a GPU)", fix="")
        if found.status == "fail"
        else found
        for found in findings
    ]


def judge_interpreter(gpu: bool) -> list[Finding]:
    if gpu and os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return [_finding("TRITON_INTERPRET", "warn", "set; the checks below ignore it", toolchain.INTERPRETING)]
    return []


def judge_assembler(card: Card, version: str | Fault, driver: Driver | None, torch_cuda: str | None) -> Finding:
    name = f"{card.device} ptxas"
    if isinstance(version, Fault):
        fix = (
            f"Unset TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH, or: {toolchain.INSTALL_TRITON} --force-reinstall"
        )
        return _finding(name, "fail", version.reason, fix, version.log)
    # torch runs on this card, so its CUDA does too, perhaps through a compatibility package.
    supported = max(release(text)[:1] for text in (driver.cuda if driver else "", torch_cuda or ""))
    if driver and driver.cuda and release(version)[:1] > supported:
        fix = (
            f"The driver may refuse Triton's kernels. {update_driver()}, or point TRITON_PTXAS_PATH and "
            f"TRITON_PTXAS_BLACKWELL_PATH at a ptxas of CUDA {supported[0]}."
        )
        return _finding(name, "warn", f"CUDA {version}, but the driver supports {driver.cuda}", fix)
    return _finding(name, "ok", f"CUDA {version}")


def _judge_triton(triton: Triton | Fault | None) -> Finding:
    if triton is None:
        return _finding("Triton", "fail", "not installed", toolchain.NO_TRITON)
    if isinstance(triton, Fault):
        fix = f"Run: {toolchain.INSTALL_TRITON} --force-reinstall"
        return _finding("Triton", "fail", f"cannot be loaded: {triton.reason}", fix, triton.log)
    first, beyond = toolchain.TRITON_RELEASES
    if not first <= release(triton.version) < beyond:
        return _finding(
            "Triton", "warn", f"{triton.version}, which is not supported", f"Run: {toolchain.INSTALL_TRITON}"
        )
    return _finding("Triton", "ok", triton.version)


def _judge_compiler(limit: float) -> Finding:
    """Builds a library, as Triton will. A compiler can be installed without the C library's headers or a linker."""
    if (compiler := toolchain.c_compiler()) is None:
        detail = f"CC is '{os.environ['CC']}', which is not a program" if "CC" in os.environ else "none found"
        return _finding("C compiler", "fail", detail, toolchain.NO_COMPILER)
    run = partial(subprocess.run, capture_output=True, text=True, errors="replace", timeout=limit)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <stdlib.h>\nint probe(void) { return rand(); }\n")
            built = run([compiler, source, "-shared", "-fPIC", "-o", source.with_suffix(".so")])
        if built.returncode == 0:
            return _finding("C compiler", "ok", run([compiler, "--version"]).stdout.partition("\n")[0] or compiler)
        problem = built.stderr.strip().partition("\n")[0] or f"it exited with status {built.returncode}"
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    fix = "Install a whole toolchain (Debian and Ubuntu: apt install build-essential), or point CC at one."
    return _finding("C compiler", "fail", f"{compiler} cannot build a library: {problem}", fix)


def _judge_headers() -> Finding:
    if (folder := toolchain.python_headers()) is None:
        return _finding("Python headers", "fail", "no Python.h", toolchain.NO_HEADERS)
    return _finding("Python headers", "ok", str(folder))


def _judge_libcuda(folder: Path | None) -> Finding:
    if folder is None:
        return _finding("libcuda", "fail", "Triton cannot find it", toolchain.NO_LIBCUDA)
    return _finding("libcuda", "ok", str(folder))


def _judge_cache(folder: Path) -> Finding:
    if fault := toolchain.cache_fault(folder):
        return _finding("kernel cache", "fail", fault, toolchain.NO_CACHE)
    return _finding("kernel cache", "ok", str(folder))
