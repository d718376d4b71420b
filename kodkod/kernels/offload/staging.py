"""Uploads that overlap the GPU's work, through a fixed amount of memory.

There are two *slots*, used in turn. Each is a pinned buffer and a buffer on the GPU. While the GPU works from one slot,
the host fills the other and a copy stream uploads it. Events order the two streams. The host waits only before it
refills a slot, for the upload before last.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.errors import root_cause
from kodkod.kernels.offload.slots import SLOT_BYTES, SLOTS
from kodkod.system.units import round_up

log = logging.getLogger(__name__)

ALIGNMENT = 16


class Place(NamedTuple):
    offset: int
    tensor: Tensor

    def within(self, buffer: Tensor) -> Tensor:
        """The tensor's copy in the bytes of its parcel."""
        return buffer[self.offset : self.offset + self.tensor.nbytes].view(self.tensor.dtype).view(self.tensor.shape)


class Parcel:
    """Tensors of the host that travel in one copy."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self.nbytes = 0

    def add(self, tensor: Tensor) -> Place:
        self.places.append(Place(self.nbytes, tensor))
        self.nbytes += round_up(tensor.nbytes, ALIGNMENT)
        return self.places[-1]


@dataclass
class _Slot:
    host: Tensor
    card: Tensor
    released: torch.cuda.Event  # after the last work that uses `card`
    uploaded: torch.cuda.Event | None = None


class Staging:
    def __init__(self, device: torch.device, slot_bytes: int = SLOT_BYTES) -> None:
        self.device, self.slot_bytes = device, slot_bytes
        self._copies = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # Torch keeps each stream's memory apart, so these cannot pin a large block that loading has freed.
        with torch.inference_mode(False), torch.cuda.device(device), torch.cuda.stream(self._copies):
            hosts = _host_buffers(slot_bytes)
            cards = [torch.empty(slot_bytes, dtype=torch.uint8, device=device) for _ in hosts]
        allocated = torch.cuda.current_stream(device).record_event()  # the memory's last owner may still be at work
        self._slots = itertools.cycle([_Slot(*pair, allocated) for pair in zip(hosts, cards, strict=True)])

    @contextlib.contextmanager
    def sent(self, parcel: Parcel) -> Iterator[Tensor]:
        """The parcel's bytes on the GPU, for work that is launched on the current stream inside this context."""
        assert parcel.nbytes <= self.slot_bytes
        slot, work = next(self._slots), torch.cuda.current_stream(self.device)
        if slot.uploaded is not None:
            slot.uploaded.synchronize()
        for place in parcel.places:
            place.within(slot.host).copy_(place.tensor)
        self._copies.wait_event(slot.released)
        with torch.cuda.device(self.device), torch.cuda.stream(self._copies):
            arrived = slot.card[: parcel.nbytes].copy_(slot.host[: parcel.nbytes], non_blocking=True)
        slot.uploaded = self._copies.record_event()
        work.wait_event(slot.uploaded)
        try:
            yield arrived
        finally:
            slot.released = work.record_event()


def _host_buffers(nbytes: int) -> list[Tensor]:
    """From pageable memory, an upload holds the host up until the driver has copied it. It still overlaps the GPU."""
    try:
        return [torch.empty(nbytes, dtype=torch.uint8, pin_memory=True) for _ in range(SLOTS)]
    except RuntimeError as error:
        log.info(f"Offloaded weights are uploaded from pageable memory, since none can be pinned: {root_cause(error)}")
        return [torch.empty(nbytes, dtype=torch.uint8) for _ in range(SLOTS)]
