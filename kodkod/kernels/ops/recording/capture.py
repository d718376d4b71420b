"""Capturing a function's work on a GPU as CUDA graphs."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch

from kodkod.kernels.ops.recording.graph_break import Work, diverted


class CaptureError(RuntimeError):
    """The function does something that a graph cannot repeat."""


class CudaRecorder:
    """The graphs of one GPU. They share a memory pool, which is safe as none leaves a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, work: Work) -> Work:
        torch.cuda.synchronize(self._device)
        # The outer stream context restores the caller's stream even when ending a broken capture raises.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            work()  # compiles kernels and starts the libraries, which a capture forbids
            self._stream.synchronize()
            try:
                with _collector_off(), _pooled_workspaces():
                    steps = self._pieces(work)
            except Exception as error:
                self._tidy()
                raise CaptureError(str(error)) from error
        torch.cuda.synchronize(self._device)

        def replay() -> None:
            with torch.cuda.device(self._device):
                for step in steps:
                    step()

        return replay

    def _pieces(self, work: Work) -> list[Work]:
        """One graph, or several with the host's own work between them."""
        steps: list[Work] = []

        def begin() -> None:
            graph = torch.cuda.CUDAGraph()
            steps.append(graph.replay)
            capture = torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local")
            piece.enter_context(capture)

        def pause(host: Work) -> None:
            piece.close()
            steps.append(host)
            begin()

        with contextlib.ExitStack() as piece, diverted(pause):
            begin()
            work()
        return steps

    def _tidy(self) -> None:
        """Clean up after a broken capture. Torch before 2.13 takes it to be under way still, and so never frees its
        memory cache. And the random generator refuses to run until another capture has ended."""
        with contextlib.suppress(RuntimeError):  # it had ended
            _private("_cuda_endAllocateToPool")(torch.cuda.current_device(), self._pool)
        graph = torch.cuda.CUDAGraph()
        with contextlib.suppress(RuntimeError):  # the first error is the one to report
            target = torch.empty(1, device=self._device)
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                target.zero_()


def _private(name: str) -> Callable[..., object]:
    """One of torch's private functions, which only save memory. A release that lacks it goes without."""
    return getattr(torch._C, name, lambda *_: None)


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    """Pause the garbage collector, since freeing a graph or a Triton kernel breaks a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _pooled_workspaces() -> Iterator[None]:
    """Makes cuBLAS take its workspace from the graphs' pool, so that it lives exactly as long as they do.

    Otherwise torch keeps one for each stream: for ever, or in later releases until any graph of that stream is freed.
    And it has only 32 streams, which it hands out again and again, so that graph may be another model's.
    """
    _private("_cuda_clearCublasWorkspaces")()
    try:
        yield
    finally:
        _private("_cuda_clearCublasWorkspaces")()
