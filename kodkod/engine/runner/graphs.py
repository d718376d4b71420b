"""Capturing a function's device work once and replaying it: CUDA graphs, and an imitation of them for the CPU.

A captured function takes nothing and returns nothing. It reads and writes tensors that outlive the graph.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kodkod.kernels.ops.recording.capture import CaptureError, CudaRecorder
from kodkod.kernels.ops.recording.graph_break import Work, diverted


class Recorder(Protocol):
    def capture(self, work: Work) -> Work:
        """A function that repeats `work`'s tensor operations on the same memory. `work` may be run several times.

        Raises `CaptureError` if it ran, but could not be recorded.
        """


def recorder_for(device: torch.device) -> Recorder:
    return CudaRecorder(device) if device.type == "cuda" else CpuRecorder()


def matches_eager(replayed: Tensor, eager: Tensor) -> bool:
    return bool((replayed - eager).norm() <= 0.02 * eager.norm())  # NaN fails too


class CpuRecorder:
    """Replays as a CUDA graph would: no Python runs, and every tensor keeps its address.

    It is slower than running eagerly. Its use is to show on any machine that a model can be captured.
    """

    def capture(self, work: Work) -> Work:
        work()
        tape = Tape()
        with tape, diverted(tape.add):
            work()
        return tape.replay


class Tape(TorchDispatchMode):
    """Records torch's operations. Before each, `between` gives any other work that has been done since the last.
    It gives up once it would keep more than `most_bytes` of results alive."""

    def __init__(self, between: Callable[[], Sequence[Work]] = tuple, most_bytes: float = math.inf) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._between, self._room = between, most_bytes
        self._steps: list[Work] = []
        self._adding = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler, which takes seconds

    @property
    def overflowed(self) -> bool:
        return self._room < 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._adding:
            return result
        if _needs_the_host(func, args, result):
            raise CaptureError(f"{func} makes the host read a tensor, which a graph cannot do")
        if self.overflowed or _is_view(func, args, result):
            return result
        options = {name: _pinned(value) for name, value in (kwargs or {}).items()}
        self._steps += [*self._between(), partial(_repeat, func, _pinned(args), options, _pinned(_leaves(result)))]
        made = (x for x in _leaves(result) if isinstance(x, Tensor) and not (args and x is args[0]))
        self._room -= sum(x.nbytes for x in made)
        return result

    def add(self, work: Work) -> None:
        """Runs work that is to be repeated as a whole."""
        self._steps += self._between()
        self._adding = True
        try:
            work()
        finally:
            self._adding = False
        self._steps.append(work)

    def replay(self) -> None:
        for step in self._steps:
            step()


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def _pinned(value: Any) -> Any:
    """`value` with aliases in place of its tensors, which keep their memory and shapes as they are now."""
    if isinstance(value, list | tuple):
        return list(map(_pinned, value))
    return value.detach() if isinstance(value, Tensor) else value


def _repeat(func: Any, args: Sequence[Any], kwargs: dict[str, Any], recorded: list[Any]) -> None:
    results = _leaves(func(*args, **kwargs))
    if func.namespace == "c10d":  # a collective ends with the handle that its caller waited on
        torch.distributed.Work.unbox(results[-1]).wait()
    for old, new in zip(recorded, results, strict=True):
        if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _is_view(func: Any, args: Sequence[Any], result: Any) -> bool:
    """Whether an operation only makes a view. Some, such as `contiguous`, call themselves views, but may copy."""
    if torch.Tag.inplace_view in func.tags:
        return True
    return func.is_view and all(
        x.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr() for x in _leaves(result)
    )


def _needs_the_host(func: Any, args: Sequence[Any], result: Any) -> bool:
    """Whether an operation gives Python a tensor's value, or has a shape that depends on one."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags or isinstance(result, int | float)
