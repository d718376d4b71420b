"""What Triton needs of a machine, found out before anything is compiled. Importing this imports no torch or Triton."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

TRITON_RELEASES = (3, 6), (3, 10)  # the first that is supported, and the first that is not
OLDEST_CAPABILITY = 75

INSTALL_TRITON = "pip install 'triton>={}.{},<{}.{}'".format(*TRITON_RELEASES[0], *TRITON_RELEASES[1])
NO_TRITON = f"Triton is not installed. Install it with: {INSTALL_TRITON} (on Windows, use WSL 2)."
NO_COMPILER = "Triton needs a C compiler. Install gcc (Debian and Ubuntu: apt install gcc) or point CC at one."
NO_HEADERS = "Triton needs Python's headers. Install them (Debian and Ubuntu: apt install python3-dev)."
INTERPRETING = "TRITON_INTERPRET is set, which emulates the kernels on the CPU. Unset it, or use --devices cpu."


def triton_obstacle(device: "torch.device") -> str | None:
    """What keeps the Triton tiers from running, and how to mend it."""
    if importlib.util.find_spec("triton") is None:
        return NO_TRITON
    import triton

    if device.type != "cuda":
        if triton.knobs.runtime.interpret:
            return None
        return "Triton needs an NVIDIA GPU. Use --kernels auto, or set TRITON_INTERPRET=1 to emulate one, very slowly."
    if triton.knobs.runtime.interpret:
        return INTERPRETING
    if c_compiler() is None:
        return NO_COMPILER
    if python_headers() is None:
        return NO_HEADERS
    return None


def c_compiler() -> str | None:
    """The one that Triton builds its launcher with. If CC is set, it tries no other."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def python_headers() -> Path | None:
    schemes = sysconfig.get_default_scheme(), "posix_prefix"  # Debian's default points into /usr/local
    folders = (Path(sysconfig.get_path("include", scheme)) for scheme in schemes)
    return next((folder for folder in folders if (folder / "Python.h").exists()), None)


def root_cause(error: BaseException) -> str:
    """The root cause in a line. Triton wraps errors in listings of the kernel's source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    assembler = [line for line in lines if line.startswith("ptxas ")]
    return (assembler[0] if assembler else lines[0 if isinstance(error, RuntimeError) else -1]).rstrip(".")[:300]


# The rest needs Triton.


def triton_version() -> str:
    import triton

    return str(triton.__version__)


def kernel_cache() -> Path:
    import triton

    return Path(triton.knobs.cache.dir)


def libcuda_folder() -> Path | None:
    """Where Triton finds the driver's library. It searches fewer places than torch does."""
    from triton.backends.nvidia.driver import libcuda_dirs

    try:
        folders = libcuda_dirs()
    except (AssertionError, OSError):  # its way of saying that there is none; no ldconfig
        return None
    return next((Path(folder) for folder in folders if Path(folder, "libcuda.so.1").exists()), None)


def assembler_version(capability: int) -> str:
    """The CUDA release of the `ptxas` that Triton uses for such a card. It ships one for old cards and one for new."""
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(capability).version)
