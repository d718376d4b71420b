"""The ranks' process group. Only tensors go through it: torch's calls for objects would unpickle them."""

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from kodkod.engine.devices.oom import is_out_of_memory
from kodkod.engine.parallel.network import LOOPBACK, interface_of, listen
from kodkod.errors import KodkodError
from kodkod.protocol.limits import LOADING_PATIENCE

UNCONNECTED = (
    "The ranks could not connect to each other. Between machines, the firewall must let every TCP port through. In "
    "Docker, add --shm-size 1g --ulimit memlock=-1. Between GPUs, try NCCL_P2P_DISABLE=1; NCCL_DEBUG=INFO shows more."
)

_LAST_RESORT = timedelta(minutes=30)  # a rank may wait long for another's compiler; stalls in a step are found sooner
_ABORT_SECONDS = 10.0
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_ONE_MACHINE = {**dict.fromkeys(_INTERFACES, "lo"), "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
_NCCL_DEFAULTS = {
    "NCCL_RUNTIME_CONNECT": "0",  # take all buffers and shared memory now, and not when a prompt first needs them
    "NCCL_GRAPH_REGISTER": "0",  # registered tensors must lie at the same offsets on all ranks, whose shards differ
}
_MIXING = {"NCCL_GRAPH_MIXING_SUPPORT": "1"}  # a prefill is launched while a decode step's graph still runs
_OWN_ABORT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}  # or torch kills rank 0's process before it can name the cause


def backend_for(places: list[tuple[str, str]]) -> str:
    """The torch.distributed backend for ranks at these (machine, device) places."""
    on_cpu = [device == "cpu" for _, device in places]
    if any(on_cpu) and not all(on_cpu):
        names = ", ".join(device for _, device in places)
        raise KodkodError(f"tensor_parallel cannot mix CPUs and GPUs ({names}). Name only one kind under devices.")
    backend = "gloo" if all(on_cpu) or len(set(places)) < len(places) else "nccl"  # NCCL refuses a card named twice
    if not (dist.is_available() and dist.is_backend_available(backend)):
        raise KodkodError(
            f"tensor_parallel needs {backend}, which torch {torch.__version__} was built without. "
            "Install torch's standard build for Linux, or turn tensor_parallel off."
        )
    return backend


def open_store(host: str, size: int, machines: Collection[str] = ()) -> TCPStore:
    """torch's rendezvous, for this machine and `machines`. Left to itself, it would obey anyone on any interface."""
    listener = listen(host, 0, only=[host, *machines] if machines else ())
    port, timeout = listener.getsockname()[1], timedelta(seconds=LOADING_PATIENCE)
    return TCPStore(host, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach())


def reach_store(host: str, port: int, size: int) -> TCPStore:
    return TCPStore(host, port, size, False, timedelta(seconds=LOADING_PATIENCE))


class ProcessGroup:
    """Implements `Collectives`, once it is connected."""

    def __init__(self, backend: str, rank: int, size: int, device: torch.device) -> None:
        if dist.is_initialized():
            raise KodkodError(
                "This process already uses torch.distributed, perhaps for another model with tensor_parallel. "
                "Close that model first, or load this one in a process of its own."
            )
        self.calls = 0
        self.capturable = backend == "nccl" or device.type == "cpu"  # gloo moves a GPU's tensors through the host
        self._backend, self._rank, self._size, self._device = backend, rank, size, device
        self._nccl, self._open = backend == "nccl", False
        self._abort: threading.Thread | None = None
        self._closing = threading.Lock()
        self._settings = contextlib.ExitStack()  # NCCL reads a variable when it first needs it, as late as in a capture
        self._all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # before torch 2.13

    def connect(self, store: TCPStore, host: str) -> None:
        """Join the group: a collective, in which NCCL takes its buffers. `host` is this rank's own address."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        hook, bound = sys.excepthook, self._device if self._nccl else None
        try:
            if self._nccl:
                self._settings.enter_context(_variables(_nccl_variables(self._rank)))
            with _variables(_network_variables(host)):
                dist.init_process_group(
                    self._backend, None, _LAST_RESORT, self._size, self._rank, store, device_id=bound
                )
                self._open = True
                self._check()
        except BaseException as error:
            self.close()
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise KodkodError(f"{UNCONNECTED} torch says: {' '.join(str(error).split())[:500]}") from error
            raise
        finally:
            sys.excepthook = hook  # torch has made it put the rank before every line

    def add_up(self, x: Tensor) -> None:
        self.calls += 1
        dist.all_reduce(x)

    def gather(self, x: Tensor) -> Tensor:
        self.calls += 1
        parts = x.new_empty(self._size, *x.shape)
        self._all_gather(parts.flatten(0, 1), x)
        return parts

    def broadcast(self, x: Tensor) -> None:
        self.calls += 1
        dist.broadcast(x, 0)

    def interrupt(self) -> None:
        """Abort the collectives, from any thread. NCCL would wait for a lost rank for ever; gloo sees its socket close.

        An abort frees the kernels at once, but returns only when no graph holds a collective. So it has a thread.
        """
        with self._closing:
            if self._nccl and self._open and self._abort is None:
                self._abort = threading.Thread(target=_abort, daemon=True)
                self._abort.start()

    def close(self, *, graphs_freed: bool = True) -> None:
        self.interrupt()
        if self._abort is not None:
            self._abort.join(_ABORT_SECONDS if graphs_freed else 0)
        elif self._open:
            self._open = False
            dist.destroy_process_group()
        self._settings.close()

    def _check(self) -> None:
        for rows in (1, 4096) if self._nccl else (1,):  # NCCL has other ways for large messages
            self._check_with(torch.full((rows, 1024), 1.0 + self._rank, device=self._device))

    def _check_with(self, x: Tensor) -> None:
        self.broadcast(x)
        self.add_up(x)
        if not bool((self.gather(x) == self._size).all()):
            raise KodkodError(
                "The devices exchange wrong data, as some boards do when GPUs copy directly to each other. "
                "Set NCCL_P2P_DISABLE=1, or turn off IOMMU and ACS in the firmware."
            )


def _abort() -> None:
    """Abort the process group. Without torch's private function, the group aborts itself and is then forgotten."""
    if (abort := getattr(dist.distributed_c10d, "_abort_process_group", None)) is not None:
        abort()
    elif (world := dist.group.WORLD) is not None:
        world.abort()
        dist.destroy_process_group()


def _nccl_variables(rank: int) -> dict[str, str]:
    defaults = {name: os.environ.get(name, value) for name, value in _NCCL_DEFAULTS.items()}
    return defaults | _MIXING | (_OWN_ABORT if rank == 0 else {})


def _network_variables(host: str) -> dict[str, str]:
    if host == LOOPBACK:
        return _ONE_MACHINE
    if (interface := interface_of(host)) is not None:
        own = zip(_INTERFACES, (interface, f"={interface}"), strict=True)  # NCCL would take a bare name for a prefix
        return {name: os.environ.get(name, value) for name, value in own}
    if not any(name in os.environ for name in _INTERFACES):
        raise KodkodError(
            f"No network interface has {host} as its first address. Name one in {' and '.join(_INTERFACES)}."
        )
    return {}


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
