"""Judges the system, the driver, torch, Triton and the cards, and says what to do about each mismatch."""

import os
import platform
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from kodkod.commands.doctor.facts import Card, CardState, Driver, Torch, Triton
from kodkod.commands.doctor.findings import ENVIRONMENT, Finding
from kodkod.ipc.pool import Fault
from kodkod.kernels.gpu.runtime import toolchain
from kodkod.kernels.gpu.runtime.toolchain import INSTALL_TRITON, OLDEST_CAPABILITY
from kodkod.system.units import GB
from kodkod.version import __version__

OLDEST_TORCH, UNTESTED_TORCH = (2, 11), (2, 14)

_finding = partial(Finding, ENVIRONMENT)
_REINSTALL = "Run ./install.sh, which picks the build of torch that suits the driver."


def release(version: str) -> tuple[int, ...]:
    """2.11.0+cu130 -> (2, 11)."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _update_driver() -> str:
    return f"Update the NVIDIA driver{_driver_place()} to version 580 or later"


def has_gpu(driver: Driver | None, torch: Torch | Fault) -> bool:
    return bool(driver and driver.cards) or (isinstance(torch, Torch) and bool(torch.cards))


def judge_system() -> Finding:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    detail = f"kodkod {__version__}, Python {platform.python_version()}, {system}"
    if fault := toolchain.scratch_fault():
        return _finding("system", "fail", f"{detail}: {fault}", toolchain.NO_SCRATCH)
    if _wsl() == 1:
        return _finding("system", "warn", detail, "WSL 1 has no GPU. In Windows, run: wsl --set-version NAME 2")
    if platform.system() == "Windows":
        return _finding("system", "fail", detail, "kodkod needs Linux. Run it in WSL 2.")
    return _finding("system", "ok", detail)


def judge_driver(driver: Driver | None, torch: Torch | Fault) -> Finding:
    works = isinstance(torch, Torch) and bool(torch.cards)
    if driver is None:
        if works or (isinstance(torch, Torch) and torch.driver_installed):
            fix = "" if works else "Install the driver's utilities. A container needs --gpus all."
            return _finding("driver", "skip" if works else "warn", "installed, but there is no nvidia-smi to ask", fix)
        fix = f"If there is an NVIDIA GPU, install its driver{_driver_place()}. A container needs --gpus all."
        return _finding("driver", "skip", "none, so models run on the CPU", fix)
    if driver.problem:
        # The utilities are often installed where there is no card.
        broken = not works and isinstance(torch, Torch) and torch.driver_installed
        fix = f"After a driver update, reboot. A container needs --gpus all. Otherwise: {_update_driver()}."
        return _finding("driver", "fail" if broken else "warn", f"nvidia-smi failed: {driver.problem}", fix)
    cuda = f", for CUDA {driver.cuda}" if driver.cuda else ""
    return _finding("driver", "ok", f"{driver.version}{cuda}: {', '.join(driver.cards)}")


def judge_torch(torch: Torch | Fault) -> Finding:
    if isinstance(torch, Fault):
        return _finding("torch", "fail", f"cannot be loaded: {torch.reason}", _REINSTALL, torch.log)
    if torch.rocm:
        return _finding("torch", "warn", f"{torch.version}, for ROCm", "AMD GPUs are not supported. Use --devices cpu.")
    detail = f"{torch.version}, " + (f"for CUDA {torch.cuda}" if torch.cuda else "without CUDA")
    if not OLDEST_TORCH <= release(torch.version) < UNTESTED_TORCH:
        tested = "kodkod needs {}.{} or later, and is untested from {}.{} on.".format(*OLDEST_TORCH, *UNTESTED_TORCH)
        return _finding("torch", "warn", detail, f"{tested} {_REINSTALL}")
    return _finding("torch", "ok", detail)


def judge_cuda(driver: Driver | None, torch: Torch) -> Finding:
    """Whether torch and the driver fit together."""
    listed, visible = len(driver.cards) if driver else 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = f"torch sees {len(torch.cards)} GPU{'' if len(torch.cards) == 1 else 's'}"
    if visible is not None:
        seen += f" with CUDA_VISIBLE_DEVICES='{visible}'"
    if torch.cards:
        return _finding("CUDA", "ok", seen)
    if not listed:
        if torch.driver_installed:
            return _finding("CUDA", "warn", seen, torch.why_no_gpu)
        return _finding("CUDA", "skip", seen)
    if torch.cuda is None:
        return _finding("CUDA", "fail", "there is a GPU, but torch was built without CUDA", _REINSTALL)
    # A driver runs any minor release of its own major one.
    if driver and driver.cuda and release(driver.cuda)[0] < release(torch.cuda)[0]:
        detail = f"torch needs CUDA {torch.cuda}, but the driver supports {driver.cuda}"
        other = " Or run ./install.sh, which picks a torch for this driver." if release(driver.cuda)[0] >= 12 else ""
        return _finding("CUDA", "fail", detail, f"{_update_driver()}.{other}")
    if visible in ("", "-1"):  # the usual ways of asking for none
        return _finding("CUDA", "warn", seen, "Unset CUDA_VISIBLE_DEVICES to use the GPU.")
    return _finding("CUDA", "fail", f"{seen}, but nvidia-smi lists {listed}", torch.why_no_gpu)


def card_obstacle(card: Card, torch: Torch) -> Finding | None:
    """Why nothing should be tried on this card."""
    if card.capability < OLDEST_CAPABILITY:
        fix = f"The kernels need sm_{OLDEST_CAPABILITY} (RTX 20) or later. Hide this card with CUDA_VISIBLE_DEVICES."
        return _finding(card.device, "fail", f"{_describe(card)}: too old", fix)
    if torch.architectures and not any(_runs_on(code, card.capability) for code in torch.architectures):
        detail = f"{_describe(card)}: torch was built only for {' '.join(torch.architectures)}"
        return _finding(card.device, "fail", detail, f"{_update_driver()}, and install torch's default build.")
    return None


def judge_card(card: Card, state: CardState | Fault) -> list[Finding]:
    if isinstance(state, Fault):
        if "out of memory" in state.reason or "busy or unavailable" in state.reason:
            return [_finding(card.device, "warn", f"{_describe(card)}: in use", "Close the programs that use it.")]
        fix = f"torch itself cannot compute on this card. Reboot. If that does not help: {_REINSTALL}"
        return [_finding(card.device, "fail", f"{_describe(card)}: {state.reason}", fix, state.log)]
    usable = _finding(card.device, "ok", f"{_describe(card)}, {state.free / GB:.1f} GB free")
    name = f"{card.device} tuning"
    tuning = _finding(name, "ok", f"saved: {state.tuning}" if state.tuning else "the defaults")
    if state.tuning_problem:
        tuning = _finding(name, "warn", "the saved file is unusable", state.tuning_problem)
    choices = _finding(f"{card.device} choices", "ok", state.choices or "none yet; a model's first load makes them")
    return [usable, tuning, choices]


def judge_toolchain(triton: Triton | Fault | None, gpu: bool, limit: float) -> list[Finding]:
    """Judges Triton and what it compiles with. All of it must pass for a GPU, and none is needed without one."""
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
        fix = f"Unset TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH, or: {INSTALL_TRITON} --force-reinstall"
        return _finding(name, "fail", version.reason, fix, version.log)
    # torch runs on this card, so its CUDA does too, perhaps through a compatibility package.
    supported = max(release(text)[:1] for text in (driver.cuda if driver else "", torch_cuda or ""))
    if driver and driver.cuda and release(version)[:1] > supported:
        fix = (
            f"The driver may refuse Triton's kernels. {_update_driver()}, or point TRITON_PTXAS_PATH and "
            f"TRITON_PTXAS_BLACKWELL_PATH at a ptxas of CUDA {supported[0]}."
        )
        return _finding(name, "warn", f"CUDA {version}, but the driver supports {driver.cuda}", fix)
    return _finding(name, "ok", f"CUDA {version}")


def _judge_triton(triton: Triton | Fault | None) -> Finding:
    if triton is None:
        return _finding("Triton", "fail", "not installed", toolchain.NO_TRITON)
    if isinstance(triton, Fault):
        fix = f"Run: {INSTALL_TRITON} --force-reinstall"
        return _finding("Triton", "fail", f"cannot be loaded: {triton.reason}", fix, triton.log)
    first, beyond = toolchain.TRITON_RELEASES
    if not first <= release(triton.version) < beyond:
        return _finding("Triton", "warn", f"{triton.version}, which is not supported", f"Run: {INSTALL_TRITON}")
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


def _describe(card: Card) -> str:
    return f"{card.name}, sm_{card.capability}, {card.memory / GB:.1f} GB"


def _runs_on(code: str, capability: int) -> bool:
    """Whether `code` runs on a card. "sm" runs on later ones of its generation, PTX on all, and "a" on its own only."""
    match = re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", code)
    if match is None or int(match[2]) > capability:
        return False
    if match[3] == "a":
        return int(match[2]) == capability
    return (match[1] == "compute" and not match[3]) or int(match[2]) // 10 == capability // 10


def _driver_place() -> str:
    return " in Windows (never inside WSL)" if _wsl() else ""


def _wsl() -> int:
    """The version of WSL, or 0 outside it."""
    kernel = platform.release()
    return 1 if kernel.endswith("-Microsoft") else 2 if "microsoft" in kernel.lower() else 0
