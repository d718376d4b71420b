"""Random tensors in the formats' own layouts. A name gives the same values on every device."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from kodkod.checkpoint.reader import TensorInfo
from kodkod.engine.formats.exl2 import QuantGroup
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS
from kodkod.models.specs import MatrixSpec
from kodkod.system.units import round_up

_PERIOD = 65521
"""How many values are drawn for a tensor. The device repeats them, and a prime period shifts from row to row."""

_SCALE_CODE_RMS = math.sqrt(sum(step**4 for step in range(1, 17)) / 16)


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype
    shape: tuple[int, ...]
    draw: Callable[[int, torch.Generator], Tensor]  # returns one period, given the most values that are needed
    seed: str = ""  # in place of the tensor's name, for tensors that must be equal

    @cached_property
    def info(self) -> TensorInfo:
        return TensorInfo(self.dtype, self.shape, math.prod(self.shape) * self.dtype.itemsize)

    def make(self, name: str, device: torch.device | str) -> Tensor:
        count = math.prod(self.shape)
        generator = torch.Generator().manual_seed(zlib.crc32((self.seed or name).encode()))
        period = self.draw(min(count, _PERIOD), generator).to(self.dtype).to(device)
        values = torch.empty(count, dtype=self.dtype, device=device)
        whole = count - count % len(period)
        values[:whole].view(-1, len(period)).copy_(period)
        values[whole:] = period[: count - whole]
        return values.view(self.shape)


def normal(deviation: float, *shape: int) -> Recipe:
    return Recipe(torch.float16, shape, lambda count, generator: deviation * torch.randn(count, generator=generator))


def signs(magnitude: float, width: int) -> Recipe:
    def draw(count: int, generator: torch.Generator) -> Tensor:
        return magnitude * (2 * torch.randint(2, (count,), generator=generator) - 1)

    return Recipe(torch.float16, (width,), draw)


# Every format's weights have a variance of 1 / in_features, so that a product keeps its input's magnitude.


def dense(matrix: MatrixSpec) -> dict[str, Recipe]:
    return {"weight": normal(matrix.in_features**-0.5, matrix.out_features, matrix.in_features)}


def exl2(matrix: MatrixSpec, groups: list[QuantGroup], inputs: str) -> dict[str, Recipe]:
    """An EXL2 matrix's tensors. Matrices that name the same `inputs` get the same act-order permutation."""
    depth, columns = matrix.in_features, round_up(matrix.out_features, 32)
    starts = list(accumulate((group.rows * group.bits // 32 for group in groups), initial=0))
    table = [number for group, start in zip(groups, starts, strict=False) for number in (group.bits, start)]
    largest = [256 * math.sqrt(12 / depth) / 2**group.bits / _SCALE_CODE_RMS for group in groups]
    return {
        "q_weight": _noise(torch.int32, starts[-1], columns),
        "q_groups": Recipe(torch.int16, (len(table),), lambda *_: torch.tensor(table)),
        "q_scale": _noise(torch.int32, len(groups), columns // 8),
        "q_scale_max": Recipe(torch.float16, (len(groups),), lambda *_: torch.tensor(largest)),
        "q_invperm": Recipe(torch.int32, (depth,), lambda _, source: torch.randperm(depth, generator=source), inputs),
    }


def exl3(matrix: MatrixSpec, rate: float) -> dict[str, Recipe]:
    depth, columns = round_up(matrix.in_features, HADAMARD_BLOCK), round_up(matrix.out_features, HADAMARD_BLOCK)
    return {
        "trellis": _noise(torch.int16, depth // 16, columns // 16, int(16 * rate)),
        "suh": signs(matrix.in_features**-0.5, depth),
        "svh": signs(1.0, columns),
        "mul1": Recipe(torch.int32, (), lambda *_: torch.tensor([MULTIPLIERS["mul1"] - 2**32])),
    }


def _noise(dtype: torch.dtype, *shape: int) -> Recipe:
    limits = torch.iinfo(dtype)
    return Recipe(dtype, shape, lambda n, source: torch.randint(limits.min, limits.max + 1, (n,), generator=source))
