"""What earlier launches may still be using when a dependent launch starts.

Such a launch may start once every program of the one before it has issued `griddepcontrol.launch_dependents` or ended.
Only after `griddepcontrol.wait` is that one sure to be complete, and its writes to be visible. If it was itself a
dependent launch that let the next go before it waited, then the one before it may be under way too.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Access(IntEnum):
    NONE, READ, WRITTEN = range(3)  # as in machine.h


class Use(NamedTuple):
    start: int
    end: int
    access: Access


def extent(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def written(tensors: Iterable[Tensor]) -> list[Use]:
    """The uses of work that is not PTX, and so may write all its tensors."""
    return [Use(x.data_ptr(), x.data_ptr() + extent(x), Access.WRITTEN) for x in tensors]


class UnderWay:
    """The memory of one stream's unfinished launches, by whole tensors."""

    def __init__(self) -> None:
        self._uses: list[Use] = []

    def access(self, start: int, end: int) -> Access:
        return max((use.access for use in self._uses if use.start < end and start < use.end), default=Access.NONE)

    def follow(self, uses: Iterable[Use], *, waited: bool = True) -> None:
        """Notes the next work, which has `waited` for all before it unless it let its own dependents go first."""
        self._uses = [*([] if waited else self._uses), *uses]

    def noting(self, work: Callable[[], None], uses: list[Use]) -> Callable[[], None]:
        """Ordinary work that is noted whenever it runs, as it may in a graph."""

        def noted() -> None:
            work()
            self.follow(uses)

        return noted
