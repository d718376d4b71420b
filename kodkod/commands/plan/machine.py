"""The devices to plan for: those that are here, or cards that are only described."""

from collections.abc import Sequence
from functools import partial

import torch

from kodkod.engine.devices import budgets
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
    sizes, sharded = _sizes(gpus), _is_sharded(options, gpus)
    chosen = budgets.choose_budgets(options, len(gpus) or budgets.gpu_count(), partial(planned_free, options, gpus))
    if sharded and len({name == "cpu" for name, _ in chosen}) > 1:
        raise KodkodError("tensor_parallel cannot mix CPUs and GPUs. Name only one kind under devices.")
    found = []
    for (name, budget), claim in zip(chosen, budgets.claims(options, chosen), strict=True):
        described = Costs(fused=options.kernels != "reference")
        costs = described if name in sizes else Kernels(torch.device(name), options.kernels).costs
        size = budget
        if name != "cpu" and sum(other == name for other, _ in chosen) == 1:
            size = sizes.get(name) or torch.cuda.get_device_properties(name).total_memory
        found.append((Device.found(name, budget, costs, claim), size))
    return found


def planned_free(options: LoadOptions, gpus: Sequence[float], name: str) -> int:
    sizes = _sizes(gpus)
    measured = sizes[name] - _CONTEXT_BYTES - budgets.CUDA_OVERHEAD if name in sizes else budgets.free_bytes(name)
    return max(measured - (_COLLECTIVE_BYTES if _is_sharded(options, gpus) and name != "cpu" else 0), 0)


def _sizes(gpus: Sequence[float]) -> dict[str, int]:
    return {f"cuda:{index}": int(size * GB) for index, size in enumerate(gpus)}


def _is_sharded(options: LoadOptions, gpus: Sequence[float]) -> bool:
    return options.tensor_parallel and len(budgets.device_names(options, len(gpus) or budgets.gpu_count())) > 1
