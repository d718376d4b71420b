"""Copies between the host and a device that do not make the host wait for the device.

Every copy gets a pinned buffer of its own from torch's host allocator, which records the copy's stream and does not
reuse the memory until the copy has run. So no buffer is ever overwritten in flight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def copy_into(target: Tensor, source: Tensor) -> None:
    """Copy between any two devices. Only a copy to the host waits, since the host reads it without a stream."""
    target.copy_(source, non_blocking=not target.is_cpu)


class Download:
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
