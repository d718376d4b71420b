"""The interface of a draft head: a drafter that reads the model's hidden states, and guesses a block on the device.

A head is called at the end of a step, before the host has seen that step's tokens. Its guesses reach the host in
the same copy as those tokens, so they cost no sync of their own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from kodkod.engine.schedule.plan import StepPlan
from kodkod.engine.schedule.sequence import Sequence


@dataclass(frozen=True)
class SampledStep:
    """A step whose forward pass and sampling are launched. Its tensors are on the device of the logits.

    The N spans that sample are in the plan's order, and have R rows of logits between them. `Sequence.tokens` holds
    all that the spans read, apart from their drafts, and none of the step's results. No span is settled yet.
    """

    plan: StepPlan
    owners: list[Sequence | None]  # for each span. None if it has ended, and its pages may be another's by now
    tokens: Tensor  # int32 [R]: the token drawn from each row
    last_rows: Tensor  # int32 [N]: the row of each span's last token that counts: its first, plus its accepted guesses
    dice: Tensor  # int32 [N, depth, 4], for `dice.pick`


class DraftHead(ABC):
    """Guesses what follows each token that a step has drawn. A wrong guess costs only time."""

    depths: tuple[int, ...]
    """The numbers of guesses that it can make at once, in rising order and without 0."""

    @abstractmethod
    def cost(self, depth: int) -> float:
        """The time that so many guesses take, as a share of a plain step's."""

    @abstractmethod
    def guess(self, step: SampledStep, depth: int) -> Tensor | None:
        """Launch `depth` guesses for each span that samples: int32 [N, depth], valid until the next call, or None if
        it has none this time. It must not wait for the device.

        Only the steps after which guesses are wanted come here. A head keeps its cache up in the model's own pass.
        """

    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept for a sequence that has ended, or has had tokens taken back."""
        return
