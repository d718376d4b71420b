"""Launching Triton kernels, and what the launch settings know about the card."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.overlap import Overlap
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.kernels.ops.tuning import Tuning, tuning_of


@dataclass(frozen=True)
class Target:
    capability: int  # 86 for sm_86
    multiprocessors: int
    tuning: Tuning = field(default_factory=Tuning)
    chooser: Chooser = field(default_factory=Chooser.standard, compare=False)
    overlap: Overlap = field(default_factory=Overlap, compare=False)

    @classmethod
    def of(cls, device: torch.device, tuning: Tuning | None = None) -> "Target":
        card = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, tuning or tuning_of(device))

    @property
    def turing(self) -> bool:
        """Turing's matrix instructions are half as deep as those of later cards."""
        return self.capability < 80

    @property
    def dependent_launches(self) -> bool:
        """Whether a launch can start before the one before it has ended."""
        return self.capability >= 90

    @property
    def warps(self) -> int:
        """Warps that fill the card, at up to 128 registers a thread."""
        return 16 * self.multiprocessors


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, /, *args: object, **options: object) -> None:
    """Runs on the device of the first argument. Triton would use the current device, whichever that is."""
    if 0 in grid:
        return
    with torch.cuda.device(first.device if first.is_cuda else -1):
        # Triton 3.9 warns unless fusion is spelled out.
        kernel.run(first, *args, grid=grid, warmup=is_dry(), enable_fp_fusion=True, **options)
