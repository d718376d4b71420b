"""Whether `gpu_layers` and `cpu_moe_offload_layers` apply, and the system memory that they may use."""

import logging
from collections.abc import Sequence

import torch

from kodkod.engine.devices.budgets import free_bytes
from kodkod.engine.planning.planner import Device
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import KernelChoice, LoadOptions

logger = logging.getLogger(__name__)


def offloaded_kernels(options: LoadOptions) -> KernelChoice:
    """The backend for offloaded layers. A choice of a Triton backend applies only to the GPUs."""
    return "reference" if options.kernels == "reference" else "auto"


def find_ram(options: LoadOptions, devices: Sequence[Device]) -> Device | None:
    """System memory, as the device for layers that `devices` have no room for. None unless they are all GPUs."""
    gpus = [device.costs.on_gpu for device in devices]
    if options.gpu_layers is not None and not all(gpus):
        if any(gpus):
            raise KodkodError("gpu_layers adds the CPU by itself. Remove cpu from devices, or remove gpu_layers.")
        logger.warning("gpu_layers is ignored, since no GPU is used.")
    if options.cpu_moe_offload_layers and not all(gpus):
        if any(gpus):
            raise KodkodError("cpu_moe_offload_layers adds the CPU by itself. Remove cpu from devices.")
        logger.warning("cpu_moe_offload_layers is ignored, since no GPU is used.")
    if not all(gpus):
        return None
    fast = offloaded_kernels(options) == "auto"  # enough for advice, which is not worth importing numba for
    costs = Costs(on_gpu=False, packed=fast, fused=fast, on_cpu_backend=fast)
    if options.gpu_layers is not None or options.cpu_moe_offload_layers:
        costs = Kernels(torch.device("cpu"), offloaded_kernels(options)).costs
    return Device("cpu", free_bytes("cpu"), costs)
