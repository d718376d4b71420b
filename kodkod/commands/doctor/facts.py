"""What is known about the installation. It holds plain values only, since it crosses from child to parent."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Driver:
    """The NVIDIA driver, as nvidia-smi describes it."""

    version: str
    cuda: str  # the newest CUDA release that it supports; empty if unknown
    cards: tuple[str, ...]
    exclusive: bool  # some card admits one process at a time
    problem: str = ""  # what nvidia-smi said instead of answering


@dataclass(frozen=True)
class Card:
    device: str
    name: str
    capability: int
    memory: int


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    rocm: bool
    architectures: tuple[str, ...]  # such as sm_86 and compute_120
    cards: tuple[Card, ...]
    driver_installed: bool
    why_no_gpu: str


@dataclass(frozen=True)
class Triton:
    version: str
    cache: Path
    libcuda: Path | None


@dataclass(frozen=True)
class CardState:
    free: int
    tuning: str  # the saved settings that differ from the defaults
    tuning_problem: str
    choices: str  # the recorded winners
