"""Whether Triton can run on a device, found out before anything is compiled."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch


def triton_obstacle(device: torch.device) -> str | None:
    """What keeps the Triton tiers from running, and how to mend it."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Install it with: pip install 'triton>=3.6,<3.10' (on Windows, use WSL 2)."
    import triton

    if device.type != "cuda":
        if triton.knobs.runtime.interpret:
            return None
        return "Triton needs an NVIDIA GPU. Use --kernels auto, or set TRITON_INTERPRET=1 to emulate one, very slowly."
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, which emulates the kernels on the CPU. Unset it, or use --devices cpu."
    if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler. Install gcc (Debian and Ubuntu: apt install gcc) or point CC at one."
    if not any(Path(sysconfig.get_path("include", scheme), "Python.h").exists() for scheme in _schemes()):
        return "Triton needs Python's headers. Install them (Debian and Ubuntu: apt install python3-dev)."
    return None


def _schemes() -> tuple[str, ...]:
    return sysconfig.get_default_scheme(), "posix_prefix"  # Debian's default points into /usr/local
