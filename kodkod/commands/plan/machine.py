"""The devices to plan for: those that are here, or cards that are only described."""

from collections.abc import Sequence
from functools import partial

import torch

from kodkod.engine.devices import budgets as devices
from kodkod.engine.planning.planner import Device
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import LoadOptions
from kodkod.system.units import GB, MB

# Loading measures both, by asking for the free memory afterwards.
_CONTEXT_BYTES = 640 * MB  # what the driver and a process's CUDA context take of an empty card
_COLLECTIVE_BYTES = 256 * MB  # NCCL's kernels and buffers


def find_devices(options: LoadOptions, gpus: Sequence[float]) -> list[tuple[Device, int]]:
    """Each device with its whole size. `gpus` describes empty cards, in GB."""
    sizes, shared = _sizes(gpus), _shared(options, gpus)
    budgets, found = devices.choose_budgets(options, len(gpus) or devices.gpu_count(), partial(free, options, gpus)), []
    if shared and len({name == "cpu" for name, _ in budgets}) > 1:
        raise KodkodError("tensor_parallel cannot mix CPUs and GPUs. Name only one kind under devices.")
    for (name, budget), claim in zip(budgets, devices.claims(options, budgets), strict=True):
        described = Costs(fused=options.kernels != "reference")
        costs = described if name in sizes else Kernels(torch.device(name), options.kernels).costs
        size = budget
        if name != "cpu" and sum(other == name for other, _ in budgets) == 1:
            size = sizes.get(name) or torch.cuda.get_device_properties(name).total_memory
        found.append((Device.found(name, budget, costs, claim), size))
    return found


def free(options: LoadOptions, gpus: Sequence[float], name: str) -> int:
    sizes = _sizes(gpus)
    measured = sizes[name] - _CONTEXT_BYTES - devices.CUDA_OVERHEAD if name in sizes else devices.free_bytes(name)
    return max(measured - _COLLECTIVE_BYTES * (_shared(options, gpus) and name != "cpu"), 0)


def _sizes(gpus: Sequence[float]) -> dict[str, int]:
    return {f"cuda:{index}": int(size * GB) for index, size in enumerate(gpus)}


def _shared(options: LoadOptions, gpus: Sequence[float]) -> bool:
    return options.tensor_parallel and len(devices.device_names(options, len(gpus) or devices.gpu_count())) > 1
