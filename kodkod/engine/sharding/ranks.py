"""What the engine tells the other processes that share a model. `parallel/` has the versions that do so."""

import contextlib
from collections.abc import Sequence

from torch import Tensor

from kodkod.engine.batch import StepShape
from kodkod.protocol.types import Adapter, ModelInfo


class RankGroup:
    """A model that one process holds alone. Only rank 0 gives orders, and the others repeat what it does next."""

    shared = False

    def adapt(self, adapters: Sequence[Adapter]) -> None:
        """These adapters are about to be read."""

    def prepare(self, batch_slots: int, chunk_size: int, graphs: bool | None) -> None:
        """A runner is about to be made."""

    def rehearse(self) -> None:
        """The runner is about to run the largest step."""

    def spare_bytes(self) -> list[int | None]:
        """What the other ranks' devices have left."""
        return []

    def allocate(self, info: ModelInfo) -> None:
        """The runner is gone, and the caches are about to get the sizes in `info`."""

    def step(self, shape: StepShape, replayed: bool, staged: Tensor) -> None:
        """A step is about to run, with the inputs `staged`, int32 on the host."""

    def vote(self, objection: str | None) -> str | None:
        """Every rank calls this at the same point. All get the first objection, if any rank has one."""
        return objection

    def in_step(self, *, timed: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around work that has collectives. An exception in it ends the team, whose ranks no longer agree on which
        comes next. So does a stall, if the work is `timed`."""
        return contextlib.nullcontext()

    def dismiss(self) -> None:
        """End the other processes, from any thread."""

    def close(self) -> None:
        """That, and free what this process needed to work with them. Any graphs must be gone by now."""
