"""An OpenAI-compatible inference server for quantized language models, and a small API for running one in process."""

import importlib
import os
from typing import TYPE_CHECKING

from kodkod.errors import KodkodError
from kodkod.version import __version__

__all__ = ["KodkodError", "Model", "__version__", "load"]

# CUDA would put the fastest card first, so that cuda:0 and gpu_split would not follow nvidia-smi. It reads this once,
# when it is first used, and every process that kodkod starts inherits it.
os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")

if TYPE_CHECKING:
    from kodkod.library import Model, load
else:

    def __getattr__(name: str) -> object:
        # The server's process imports this package too, and must not pay for torch.
        if name in ("Model", "load"):
            return getattr(importlib.import_module("kodkod.library"), name)
        raise AttributeError(f"module 'kodkod' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
