"""Triton's driver for the virtual cards. Triton specialises, compiles and assembles as ever; the PTX is what runs."""

import os
import random
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.virtual_gpu.cards import CARDS, HOLLOW, MODELS, MOST_CARDS
from tests.virtual_gpu.cuda import native, streams
from tests.virtual_gpu.cuda.operations import mapped, on_host, tensors_in
from tests.virtual_gpu.faults import Hazard
from tests.virtual_gpu.ptx.executor import FATAL, Argument, Kernel, flatten
from tests.virtual_gpu.ptx.parse import Unsupported

launched: Counter[str] = Counter()  # by the kernel's name
order = random.Random(int(os.environ.get("VIRTUAL_GPU_ORDER", "0")))  # seeds each launch's programs and warps

_GRID_LIMITS = 2**31 - 1, 65535, 65535
_SCRATCH_POINTERS = 2  # which Triton adds to every kernel's parameters


def read_ptx(metadata: Any) -> str:
    return Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()


class _Launcher:
    """One compiled variant on one card."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata, self._card = source.signature, metadata, native.call("current_device")
        streams.counts["variants"] += 1

    def __call__(self, *given: Any) -> None:
        grid, args, name = given[:3], given[9:], self._metadata.name
        if any(not 0 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise streams.CudaError(f"Triton Error [CUDA]: invalid argument (the grid {grid})")
        tensors = tensors_in(args)
        for tensor in (tensor for tensor in tensors if tensor.data_ptr()):
            if tensor.is_cpu and not tensor.is_pinned():
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if tensor.is_cuda and tensor.device.index != self._card:
                raise Hazard(f"{name} runs on cuda:{self._card}, with data on {tensor.device}")
        launched[name] += 1
        bound = zip(self._signature.items(), mapped(on_host, args), strict=True)
        arguments = [item for (label, kind), value in bound for item in flatten(label, value, kind)]
        streams.submit(self._card, lambda: self._run(grid, arguments), tensors, "launches")

    def _run(self, grid: tuple[int, ...], arguments: list[Argument]) -> None:
        if HOLLOW or 0 in grid:
            return
        assert len(self._kernel.module.parameters) == len(arguments) + _SCRATCH_POINTERS
        overlap = streams.under_way[self._card], self._metadata.launch_pdl
        if faults := self._kernel.run(grid, arguments, order.getrandbits(64), *overlap):
            raise Hazard("\n".join(map(str, sorted(faults, key=lambda fault: fault.problem not in FATAL))))

    @cached_property
    def _kernel(self) -> Kernel:
        try:
            return Kernel(read_ptx(self._metadata), self._metadata.num_warps, self._metadata.shared)
        except Unsupported as error:  # or kodkod would fall back, and the kernel would pass for tested
            raise Hazard(f"unsupported PTX in {self._metadata.name}: {error}") from error


class _Driver:
    """Triton keeps what it has compiled by the device's number. Tests change the cards, so that holds the model too."""

    launcher_cls = _Launcher

    def __init__(self) -> None:
        self.utils = self

    def get_current_device(self) -> int:
        index = native.call("current_device")
        return CARDS[index].capability * MOST_CARDS + index

    def get_current_stream(self, device: int) -> int:
        return native.call("current_stream", device % MOST_CARDS)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.get_current_device() // MOST_CARDS, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        card = next(card for card in MODELS.values() if card.capability == device // MOST_CARDS)
        return {"max_shared_mem": card.shared_memory_per_block_optin}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[object, object, int, int, int]:
        """The module, the function, registers, spills, and the most threads."""
        return name, name, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass


def install() -> None:
    triton.runtime.driver.set_active(_Driver())
