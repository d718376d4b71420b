"""The bytes that a step's launches move to and from a card's memory, found by running their PTX on the virtual GPU.

Each program's reads and writes are counted in sectors of 32 bytes, each sector once. Where a launch uses no more of a
tensor than fits the L2 cache, as with activations, its programs share those sectors too. Nothing is shared between
launches. One of torch's operations reads its operands and writes its results.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from benchmarks.ahead_of_time import Launch, recording
from benchmarks.tracing import TorchLaunches, pretending
from benchmarks.verification.steps import DRAFTED, Subject
from kodkod.engine.runner.runner import Runner
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.models.shapes import SHAPES
from tests.virtual_gpu.cards import MODELS
from tests.virtual_gpu.ptx.executor import Kernel, flatten

_L2_BYTES = MODELS["3090"].L2_cache_size  # as small as any that the 27B fits beside
_HEAD_PARTS = 20  # of which one is run. The 27B's still has so many strips that its depth is not split


def launch_bytes(launch: Launch, grid: Sequence[int], capability: int) -> int:
    binary = launch.binary(capability)
    values = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options
    arguments = [each for name, kind in binary.src.signature.items() for each in flatten(name, values[name], kind)]
    kernel = Kernel(binary.asm["ptx"], binary.metadata.num_warps, binary.metadata.shared)
    counts = kernel.traffic(grid, arguments)
    return sum(each.distinct if each.distinct <= _L2_BYTES else each.by_program for each in counts)


class _Counting(TorchLaunches):
    """Work on a tensor with `head_columns` counts for the whole head."""

    def __init__(self, capability: int, head_columns: int | None) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()
        self._capability, self._head_columns = capability, head_columns
        self._known: dict[object, int] = {}

    def launch(self, launch: Launch, grid: tuple[int, ...]) -> None:
        """One that differs from an earlier one only in its tensors' contents is not run again."""
        operands = tree_leaves((launch.args, launch.options))
        key = launch.key(self._capability), grid, *(x.shape if isinstance(x, Tensor) else x for x in operands)
        if key not in self._known:
            self._known[key] = launch_bytes(launch, grid, self._capability)
        self._add(launch.name, self._known[key], operands)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        before, result = self.count, super().__torch_dispatch__(func, types, args, kwargs)
        if self.count > before:
            read = result if func.overloadpacket.__name__ == "index_select" else (args, kwargs)
            tensors = [x for x in tree_leaves((read, result)) if isinstance(x, Tensor)]
            self._add("torch", sum(x.nbytes for x in tensors), tensors)
        return result

    def _add(self, name: str, nbytes: int, operands: Sequence[object]) -> None:
        of_head = any(isinstance(x, Tensor) and self._head_columns in x.shape[-1:] for x in operands)
        self.moved[name] += nbytes * (_HEAD_PARTS if of_head else 1)


@contextlib.contextmanager
def counting(capability: int, head_columns: int | None = None) -> Iterator[Counter[str]]:
    """Runs Triton's launches on the CPU's tensors, and adds up the bytes that they move, by the kernel's name."""

    def run(kernel: Any, *args: object, grid: tuple[int, ...], warmup: bool, **options: object) -> None:
        mode.launch(Launch(kernel, args, options), grid)

    with mock.patch.object(JITFunction, "run", run), _Counting(capability, head_columns) as mode:
        yield mode.moved


@torch.inference_mode()
def step_bytes(target: Target) -> tuple[Counter[str], Counter[str]]:
    """Of the 27B's plain step and its step with a draft, on the tuned kernels' standard ways."""
    subject, steps = Subject(), []
    columns = SHAPES[subject.shape]["vocab_size"] // _HEAD_PARTS
    assert columns % 128 == 0
    sizes = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": columns}
    with pretending(target):
        with recording():
            model = subject.load("cpu", "tuned", **sizes)
        runner = Runner(model, 1 + DRAFTED, 64, graphs=False)
        for drafted in (0, DRAFTED):
            with counting(target.capability, columns) as moved:
                runner.forward(subject.step(model, drafted))
            steps.append(moved)
    return steps[0], steps[1]
