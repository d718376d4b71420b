"""What the contests among products share: their ranges of rows, their inputs and their check."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kodkod.kernels.choice.results import INT8
from kodkod.kernels.ops.recording.dry_run import is_dry
from kodkod.system.units import ceil_div

FP16_SUMS = "fp16-sums"
TIMED_ROWS = 1024  # of a prefill

_TOLERANCES = {FP16_SUMS: 0.01, INT8: 0.08}  # of a column's largest value. int8's typical error is 1% of a typical one
_TIMED_VALUES = 1 << 25  # in a timed result, which bounds the memory for a head


class Candidate(Protocol):
    """A product that reads the standard one's inputs and writes its kind of sums, so that the kernels around it stay
    the same. It fuses no epilogue."""

    def splits(self, rows: int) -> int:
        """Of float32 sums. Float16 ones have one."""

    def multiply(self, inputs: Sequence[Tensor], sums: Tensor, *, disposable: bool) -> None:
        """inputs: float16 [rows, depth] for each matrix, which may be overwritten if `disposable`. sums: [splits, rows,
        the matrices' columns side by side]."""


@dataclass(frozen=True)
class RowRange:
    """The step sizes that one contest decides."""

    first: int
    last: int | None = None

    def __contains__(self, rows: int) -> bool:
        return self.first <= rows and (self.last is None or rows <= self.last)

    def __str__(self) -> str:
        return f"{self.first} rows or more" if self.last is None else f"{self.first} to {self.last} rows"

    def timed(self, columns: int) -> int:
        """The size that stands for all of them."""
        if self.last is None:
            return max(self.first, min(TIMED_ROWS, _TIMED_VALUES // columns))
        return 16 * ceil_div(self.first - 1 + self.last, 32)


def trial_rows(rows: int, width: int, device: torch.device) -> Tensor:
    """float16 [rows, width], whose rows differ in size and so in their units."""
    generator = torch.Generator(device).manual_seed(0)
    sizes = torch.rand(rows, 1, generator=generator, device=device) + 0.25
    return torch.randn(rows, width, generator=generator, device=device, dtype=torch.float16).mul_(sizes)


def check_candidate(name: str, got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Compares with the standard product's results, where the model's weights let those stay within FP16. Errors are
    measured by column, since a few columns may dwarf the rest, and a row in which they cancel is no fault."""
    for result, wanted in () if is_dry() else zip(got, expected, strict=True):
        inside = wanted.abs() < torch.finfo(torch.float16).max
        errors, sizes = (each.abs().where(inside, 0).amax(0).float() for each in (result - wanted, wanted))
        if not (error := float((errors / sizes.clamp(min=1e-4)).max())) <= _TOLERANCES[name]:  # NaN fails too
            raise ArithmeticError(f"its result is off by {error:.1%}")
