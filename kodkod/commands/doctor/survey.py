"""Reads the facts that need torch or Triton. These run in children, since either may crash as it is imported."""

import dataclasses
import importlib.util

from kodkod.commands.doctor.facts import Card, CardState, Torch, Triton
from kodkod.kernels.choice.results import describe_winners
from kodkod.kernels.gpu.runtime import toolchain
from kodkod.system.logs import warnings_logged


def read_torch() -> Torch:
    import torch

    from kodkod.engine.devices.budgets import driver_installed, why_no_gpu

    cards = []
    if torch.version.cuda and torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            cards.append(Card(f"cuda:{index}", card.name, 10 * card.major + card.minor, card.total_memory))
    version, rocm, architectures = str(torch.__version__), bool(torch.version.hip), tuple(torch.cuda.get_arch_list())
    return Torch(version, torch.version.cuda, rocm, architectures, tuple(cards), driver_installed(), why_no_gpu())


def read_triton() -> Triton | None:
    if importlib.util.find_spec("triton") is None:
        return None
    return Triton(toolchain.triton_version(), toolchain.kernel_cache(), toolchain.libcuda_folder())


def read_card(name: str) -> CardState:
    """A card's free memory, tuning and choices. Raises unless torch can compute on it."""
    import torch

    from kodkod.kernels.choice.record import Record
    from kodkod.kernels.ops.tuning import Tuning, tuning_of

    device = torch.device(name)
    ones = torch.ones(64, 64, dtype=torch.float16, device=device)
    if not bool((ones @ ones == 64).all()):
        raise RuntimeError("torch's own matrix product is wrong")
    with warnings_logged() as warnings:
        saved = dataclasses.asdict(tuning_of(device))
    changes = ", ".join(f"{key} {value}" for key, value in saved.items() if value != getattr(Tuning(), key))
    winners = describe_winners(Record(torch.cuda.get_device_name(device)).choices())
    return CardState(torch.cuda.mem_get_info(device)[0], changes, " ".join(warnings), winners)
