"""Launching Triton kernels, and what the launch settings know about the card."""

from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from kodkod.kernels.tuning import Tuning, tuning_of

if triton.knobs.runtime.interpret:
    from kodkod.kernels import interpreter

    interpreter.install()


@dataclass(frozen=True)
class Target:
    capability: int  # 86 for sm_86
    multiprocessors: int
    tuning: Tuning = field(default_factory=Tuning)

    @classmethod
    def of(cls, device: torch.device, tuning: Tuning | None = None) -> "Target":
        tuning = tuning or tuning_of(device)
        if device.type != "cuda":
            return cls(86, 1, tuning)
        card = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, tuning)

    @property
    def turing(self) -> bool:
        """Turing's matrix instructions are half as deep as those of later cards."""
        return self.capability < 80

    @property
    def warps(self) -> int:
        """Warps that fill the card, at up to 128 registers a thread."""
        return 16 * self.multiprocessors


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, /, *args: object, **options: object) -> None:
    """Runs on the device of the first argument. Triton would use the current device, whichever that is."""
    if 0 in grid:
        return
    with torch.cuda.device(first.device if first.is_cuda else -1):
        kernel[grid](first, *args, enable_fp_fusion=True, **options)  # Triton 3.9 warns unless this is spelled out
