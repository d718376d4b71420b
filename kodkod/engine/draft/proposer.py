"""The interface of a source of draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from kodkod.engine.schedule.sequence import Sequence


class Proposer(ABC):
    @abstractmethod
    def chances(self, sequence: Sequence, isolated: bool) -> Iterator[float]:
        """For each token that could be guessed next, the chance that it is right if those before it are. If a token is
        in flight, they are of those after it. A sequence that is `isolated` when first seen learns from no other."""

    @abstractmethod
    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many guesses for each sequence, whose `chances` have just been asked for."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """Drop what is kept for a sequence that has ended, or has had tokens taken back."""

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Take note of the outcome of a draft."""
        return

    def lag(self, sequence: Sequence) -> int:
        """The tokens that the proposer must `read` before it can propose."""
        return 0

    def read(self, sequences: list[Sequence]) -> int:
        """Work off up to a chunk of these sequences' lag, and say how many tokens that was."""
        return 0
