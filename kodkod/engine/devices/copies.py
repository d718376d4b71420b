"""Copies to, from and between devices that do not make the host wait for a device.

Every copy gets a pinned buffer of its own from torch's host allocator, which records the copy's stream and does not
reuse the memory until the copy has run. So no buffer is ever overwritten in flight.
"""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

logger = logging.getLogger(__name__)

_PROBE_SIZES = (16, 2**18)  # the driver may send small and large copies by different ways


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Copy between any two devices. Only a copy to the host waits, since the host reads it without a stream."""
    target.copy_(_bound_for(target.device, source), non_blocking=not target.is_cpu)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`, copied as by `copy_into` unless it is already there."""
    return _bound_for(device, tensor).to(device, non_blocking=device.type != "cpu")


def _bound_for(device: torch.device, tensor: Tensor) -> Tensor:
    between_cards = tensor.device.type == device.type == "cuda" and tensor.device != device
    return tensor.cpu() if between_cards and not _copies_arrive(tensor.device, device) else tensor


@cache
def _copies_arrive(source: torch.device, target: torch.device) -> bool:
    """Whether peer copies work. Behind an IOMMU, and with some drivers, cards lose the data without an error."""
    patterns = [torch.arange(1, 1 + size, dtype=torch.int32) for size in _PROBE_SIZES]
    copies = (torch.zeros_like(each, device=target).copy_(each.to(source)) for each in patterns)
    if all(torch.equal(copy.cpu(), each) for copy, each in zip(copies, patterns, strict=True)):
        return True
    logger.warning(
        f"Direct copies from {source} to {target} lose their data, so they go through system memory, which is slower. "
        "Turning off IOMMU and ACS in the firmware, or a newer driver, may mend that."
    )
    return False


class HostCopy:
    """Tensors of one device, on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._arrival: torch.cuda.Event | None = None
        if tensors and tensors[0].is_cuda:
            self._tensors = [
                torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
                for tensor in tensors
            ]
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[NDArray[Any]]:
        """Wait for these copies, but not for work that was launched after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return [tensor.numpy() for tensor in self._tensors]
