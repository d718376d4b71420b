"""A stand-in for NCCL. A collective is work on the card's stream, so graphs capture and replay it; gloo carries it."""

import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as gloo  # whose own names stay as they are

from tests.virtual_gpu.cards import CARDS
from tests.virtual_gpu.cuda import streams
from tests.virtual_gpu.cuda.graphs import index_of
from tests.virtual_gpu.cuda.operations import on_host
from tests.virtual_gpu.faults import Hazard

_POLL_SECONDS = 1e-4
_abort_gloo = gloo._abort_process_group
_gather_name = "all_gather_single" if hasattr(gloo, "all_gather_single") else "all_gather_into_tensor"

Start = Callable[[Tensor, Tensor], Any]
"""Starts gloo's collective on a result and an input, and returns its handle."""


@dataclass
class _Communicator:
    card: int
    aborted: threading.Event = field(default_factory=threading.Event)

    def finish(self, start: Callable[[], Any]) -> bool:
        """NCCL does not notice a lost rank: its kernel waits until the communicator is aborted."""
        try:
            handle = start()
            while not handle.is_completed():
                if self.aborted.is_set():
                    return False
                time.sleep(_POLL_SECONDS)
            handle.wait()
        except (RuntimeError, ValueError):
            self.aborted.wait()
            return False
        return True

    def from_every_rank(self, value: int) -> list[int] | None:
        values = torch.zeros(dist.get_world_size(), dtype=torch.int64)
        return values.tolist() if self.finish(lambda: _gather(values, torch.tensor([value]))) else None


_communicator: _Communicator | None = None


def _gather(result: Tensor, given: Tensor) -> Any:
    return getattr(gloo, _gather_name)(result, given, async_op=True)


def _init_process_group(backend: str | None = None, *args: Any, device_id: Any = None, **options: Any) -> None:
    global _communicator
    _communicator = None
    if backend != "nccl":
        return gloo.init_process_group(backend, *args, device_id=device_id, **options)
    gloo.init_process_group("gloo", *args, **options)
    _communicator = _Communicator(index_of(device_id))
    cards = _communicator.from_every_rank(_communicator.card) or []
    if len(set(cards)) < len(cards):
        raise streams.CudaError("NCCL error: invalid usage. Duplicate GPU detected")


def _abort_process_group(*args: Any) -> None:
    if _communicator is not None:
        _communicator.aborted.set()
    _abort_gloo(*args)


def _collective(name: str, result: Tensor, given: Tensor, start: Start) -> None:
    if (communicator := _communicator) is None:  # gloo takes a card's tensors through the host
        streams.wait_implicitly(given.device.index, f"gloo's {name}")
        with torch.inference_mode():
            start(on_host(result), on_host(given)).wait()
        return
    if not (result.is_cuda and given.is_cuda):
        raise streams.CudaError("No backend type associated with device type cpu")
    if not (result.is_contiguous() and given.is_contiguous()):
        raise ValueError("Tensors must be contiguous")
    if {result.device.index, given.device.index} != {communicator.card}:
        raise streams.CudaError(f"Tensor found on {given.device} but backend constrained to cuda:{communicator.card}")
    if communicator.aborted.is_set():
        raise streams.CudaError("NCCL communicator was aborted")
    text, target, source = f"{name} of {given.numel()} {given.dtype}", on_host(result), on_host(given)

    def work() -> None:
        if communicator.aborted.is_set() or (kinds := communicator.from_every_rank(zlib.crc32(text.encode()))) is None:
            return
        if len(set(kinds)) > 1:
            raise Hazard(f"the ranks are in different collectives: rank {dist.get_rank()} is in {text}")
        staged = target.clone()  # an aborted collective may outlive the card's memory
        if communicator.finish(lambda: start(staged, source.clone())):
            target.copy_(staged)

    streams.submit(communicator.card, work, [result, given], "collectives")


def _on_cards(name: str, virtual: Callable[..., None]) -> None:
    def either(tensor: Tensor, *args: Any, **options: Any) -> Any:
        ours = tensor.is_cuda or (_communicator is not None and dist.is_initialized())
        return (virtual if ours else getattr(gloo, name))(tensor, *args, **options)

    setattr(dist, name, either)


def install() -> None:
    def all_reduce(x: Tensor) -> None:
        _collective("all_reduce", x, x, lambda result, _: gloo.all_reduce(result, async_op=True))

    def broadcast(x: Tensor, src: int) -> None:
        _collective(f"broadcast from {src}", x, x, lambda result, _: gloo.broadcast(result, src, async_op=True))

    _on_cards("all_reduce", all_reduce)
    _on_cards("broadcast", broadcast)
    _on_cards(_gather_name, lambda result, given: _collective("all_gather", result, given, _gather))
    dist.init_process_group = _init_process_group
    dist.is_backend_available = lambda name: bool(CARDS) if name == "nccl" else gloo.is_backend_available(name)
    gloo._abort_process_group = _abort_process_group
