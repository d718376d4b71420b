"""What Triton needs of a machine, found out before anything is compiled. Importing this imports no torch or Triton."""

import importlib.util
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from kodkod.errors import root_cause

if TYPE_CHECKING:
    import torch

TRITON_RELEASES = (3, 6), (3, 10)  # the first that is supported, and the first that is not
OLDEST_CAPABILITY = 75

INSTALL_TRITON = "pip install 'triton>={}.{},<{}.{}'".format(*TRITON_RELEASES[0], *TRITON_RELEASES[1])
NO_TRITON = f"Triton is not installed. Install it with: {INSTALL_TRITON} (on Windows, use WSL 2)."
NO_COMPILER = "Triton needs a C compiler. Install gcc (Debian and Ubuntu: apt install gcc) or point CC at one."
NO_HEADERS = "Triton needs Python's headers. Install them (Debian and Ubuntu: apt install python3-dev)."
NO_LIBCUDA = "Run sudo ldconfig, or set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1 (in WSL: /usr/lib/wsl/lib)."
NO_CACHE = "Set TRITON_CACHE_DIR to a folder that can be written, and that programs can run from."
NO_SCRATCH = "Set TMPDIR to a folder that can be written."
INTERPRETING = "TRITON_INTERPRET is set, and Triton's interpreter cannot run these kernels. Unset it."


def triton_obstacle(device: "torch.device") -> str | None:
    """What keeps the Triton backends from running, and how to mend it."""
    if device.type != "cuda":
        return "Triton needs an NVIDIA GPU. Use --kernels auto."
    if importlib.util.find_spec("triton") is None:
        return NO_TRITON
    import triton

    if triton.knobs.runtime.interpret:
        return INTERPRETING
    if c_compiler() is None:
        return NO_COMPILER
    if python_headers() is None:
        return NO_HEADERS
    try:
        start_driver()
    except Exception as error:  # the C compiler, the loader and Triton's own assertions each have their kinds
        if advice := folder_advice():
            return advice
        if libcuda_folder() is None:
            return f"Triton cannot find the driver's library. {NO_LIBCUDA}"
        return f"Triton cannot start: {root_cause(error)}. Run kodkod doctor."
    return None


def c_compiler() -> str | None:
    """The compiler that Triton builds its launcher with. If CC is set, it tries no other."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def python_headers() -> Path | None:
    schemes = sysconfig.get_default_scheme(), "posix_prefix"  # Debian's default points into /usr/local
    folders = (Path(sysconfig.get_path("include", scheme)) for scheme in schemes)
    return next((folder for folder in folders if (folder / "Python.h").exists()), None)


def cache_fault(folder: Path) -> str | None:
    """Why Triton cannot keep its kernels in a folder, which need not exist yet."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if fault := _write_fault(existing):
        return f"{folder} cannot be written: {fault}"
    if os.statvfs(existing).f_flag & getattr(os, "ST_NOEXEC", 0):  # Triton loads its launcher from there
        return f"{folder} is mounted noexec"
    return None


def scratch_fault() -> str | None:
    """Why no temporary file can be written, as Triton's assembler and compiler need."""
    fault = _write_fault(None)
    return fault and f"no temporary file can be written: {fault}"


def _write_fault(folder: Path | None) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        return error.strerror
    return None


# The rest needs Triton.


def triton_version() -> str:
    import triton

    return str(triton.__version__)


def start_driver() -> None:
    """Builds Triton's link to the driver, or loads it from the cache. No kernel can be launched if this raises."""
    import triton

    _ = triton.runtime.driver.active


def folder_advice() -> str | None:
    """Advice for a failure to compile, if a folder is to blame. Cached kernels need none to be writable."""
    if fault := cache_fault(kernel_cache()):
        return f"Triton's cache {fault}. {NO_CACHE}"
    if fault := scratch_fault():
        return f"Triton cannot compile, since {fault}. {NO_SCRATCH}"
    return None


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
