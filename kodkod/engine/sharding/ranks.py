"""What the engine tells the other processes that share a model. `parallel/` has the versions that do so."""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from kodkod.engine.batch import StepShape
from kodkod.engine.schedule.host_pages import PageCopy
from kodkod.protocol.types import Adapter, ModelInfo


class RankGroup:
    """A group of one rank. In larger groups rank 0 announces each action, and the other ranks repeat it."""

    shared = False
    keeps_rows_alike = True  # whether the other ranks, and the sums over all, leave a row's bits to the row alone

    def adapt(self, adapters: Sequence[Adapter]) -> None:
        """Announces that these adapters are about to be read."""

    def prepare(self, batch_slots: int, chunk_size: int, graphs: bool | None) -> None:
        """Announces that a runner is about to be made."""

    def rehearse(self) -> None:
        """Announces that the runner is about to run the largest step."""

    def spare_bytes(self) -> list[int | None]:
        """The free bytes on the other ranks' devices."""
        return []

    def allocate(self, info: ModelInfo) -> None:
        """Announces that the runner is gone, and that the caches are about to get the sizes in `info`."""

    def step(self, shape: StepShape, replayed: bool, staged: Tensor) -> None:
        """Announces a step, whose inputs are `staged` as int32 on the host."""

    def open_tier(self) -> list[tuple[Sequence[int], int]]:
        """Gives the other ranks an empty second tier. Returns each one's `PageStore.sizes` and free system memory."""
        return []

    def transfer(self, copies: Sequence[PageCopy], awaited: int) -> None:
        """Announces a call of `PageStore.start`."""

    def vote(self, objection: str | None) -> str | None:
        """Returns the first objection of any rank to all of them. Every rank must call this at the same point."""
        return objection

    def in_step(self, *, timed: bool = False) -> contextlib.AbstractContextManager[None]:
        """Guards work that has collectives. An exception in it ends the rank group, whose ranks no longer agree on
        which collective comes next. So does a stall, if the work is `timed`."""
        return contextlib.nullcontext()

    def dismiss(self) -> None:
        """Stops the other ranks, from any thread."""

    def close(self) -> None:
        """Stops the other ranks and destroys the process group. Any graphs must be gone by now."""
