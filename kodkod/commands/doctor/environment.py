"""Judges the system, the driver, torch and the cards, and says what to do about each mismatch."""

import os
import platform
import re
from functools import partial

from kodkod.commands.doctor.facts import Card, CardState, Driver, Torch
from kodkod.commands.doctor.findings import ENVIRONMENT, Finding
from kodkod.ipc.pool import Fault
from kodkod.kernels.gpu.runtime.toolchain import NO_SCRATCH, OLDEST_CAPABILITY, scratch_fault
from kodkod.system.units import GB
from kodkod.version import __version__

OLDEST_TORCH, UNTESTED_TORCH = (2, 11), (2, 14)

_finding = partial(Finding, ENVIRONMENT)
_REINSTALL = "Run ./install.sh, which picks the build of torch that suits the driver."


def release(version: str) -> tuple[int, ...]:
    """2.11.0+cu130 -> (2, 11)."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def update_driver() -> str:
    return f"Update the NVIDIA driver{_driver_place()} to version 580 or later"


def has_gpu(driver: Driver | None, torch: Torch | Fault) -> bool:
    return bool(driver and driver.cards) or (isinstance(torch, Torch) and bool(torch.cards))


def judge_system() -> Finding:
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    detail = f"kodkod {__version__}, Python {platform.python_version()}, {system}"
    if fault := scratch_fault():
        return _finding("system", "fail", f"{detail}: {fault}", NO_SCRATCH)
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
        fix = f"After a driver update, reboot. A container needs --gpus all. Otherwise: {update_driver()}."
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
    seen = f"torch sees {len(torch.cards)} GPU{'s' * (len(torch.cards) != 1)}"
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
        return _finding("CUDA", "fail", detail, f"{update_driver()}.{other}")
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
        return _finding(card.device, "fail", detail, f"{update_driver()}, and install torch's default build.")
    return None


def judge_card(card: Card, state: CardState | Fault) -> list[Finding]:
    if isinstance(state, Fault):
        if "out of memory" in state.reason or "busy or unavailable" in state.reason:
            return [_finding(card.device, "warn", f"{_describe(card)}: in use", "Close the programs that use it.")]
        fix = f"torch itself cannot compute on this card. Reboot. If that does not help: {_REINSTALL}"
        return [_finding(card.device, "fail", f"{_describe(card)}: {state.reason}", fix, state.log)]
    usable = _finding(card.device, "ok", f"{_describe(card)}, {state.free / GB:.1f} GB free")
    name = f"{card.device} tuning"
    if state.tuning_problem:
        return [usable, _finding(name, "warn", "the saved file is unusable", state.tuning_problem)]
    return [usable, _finding(name, "ok", f"saved: {state.tuning}" if state.tuning else "the defaults")]


def _describe(card: Card) -> str:
    return f"{card.name}, sm_{card.capability}, {card.memory / GB:.1f} GB"


def _runs_on(code: str, capability: int) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card. With an "a", on its own only."""
    match = re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", code)
    if match is None or int(match[2]) > capability:
        return False
    if match[3] == "a":
        return int(match[2]) == capability
    return (match[1] == "compute" and not match[3]) or int(match[2]) // 10 == capability // 10


def _driver_place() -> str:
    return " in Windows (never inside WSL)" if _wsl() else ""


def _wsl() -> int:
    """Its version, or 0."""
    kernel = platform.release()
    return 1 if kernel.endswith("-Microsoft") else 2 * ("microsoft" in kernel.lower())
