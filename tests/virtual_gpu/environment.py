"""Whether this machine can run the virtual GPU, and the variables that give it to a process and its children."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from tests.virtual_gpu import faults

SITE = Path(__file__).with_name("site")


def obstacle() -> str | None:
    """Imports neither torch nor Triton."""
    if sys.platform != "linux":
        return "the virtual GPU needs Linux"
    if importlib.util.find_spec("triton") is None:
        return "the virtual GPU needs Triton"
    for variable, default in (("CXX", "g++"), ("CC", "gcc")):
        if shutil.which(compiler := os.environ.get(variable, default)) is None:
            return f"the virtual GPU needs {compiler}, version 12 or later"
    if Path(importlib.util.find_spec("torch").origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return f"the virtual GPU needs a CPU build of torch, and {importlib.metadata.version('torch')} is for CUDA"
    return None


def variables(cards: str, fault_file: Path, *, hollow: bool = False) -> dict[str, str]:
    path = [str(SITE), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(path)),
        "VIRTUAL_GPU": cards,
        "VIRTUAL_GPU_HOLLOW": str(int(hollow)),
        faults.VARIABLE: str(fault_file),
    }


def cache_folder() -> Path:
    """For the native code, which is built once for each machine."""
    return Path(os.environ.get("VIRTUAL_GPU_CACHE") or Path.home() / ".cache/kodkod-virtual-gpu")
