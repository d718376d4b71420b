"""The candidates' names, and what a contest among them came to. Free of torch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

STANDARD = "standard"
INT8 = "int8"
NAMES = (
    "fp16-sums",
    INT8,
    "packed-prefill",
    "prefill-graphs",
    "fused-attention",
    "split-state",
    "equal-spans",
    "dependent-launch",
    "prefetch",
    "fused-sampling",
    "pinned-uploads",
    "visiting-experts",
)
"""The candidates besides `STANDARD`. A variant of one is listed too, with a hyphen and a suffix."""

OUT_OF_TIME = "the load's time for contests was used up"


def is_variant(name: str, of: str) -> bool:
    return name == of or name.startswith(f"{of}-")


@dataclass(frozen=True)
class Trial:
    candidate: str
    seconds: float | None = None  # the median of one run
    skipped: str | None = None  # why it has no time


@dataclass(frozen=True)
class Choice:
    operation: str
    shape: str
    winner: str
    trials: tuple[Trial, ...] = ()  # none if the winner was pinned

    @property
    def out_of_time(self) -> bool:
        return any(trial.skipped == OUT_OF_TIME for trial in self.trials)


def describe_winners(choices: Iterable[Choice]) -> str:
    """Such as "prefill: int8 (3 shapes), standard (1); sampling: fused-sampling"."""
    winners: dict[str, Counter[str]] = {}
    for choice in choices:
        winners.setdefault(choice.operation, Counter())[choice.winner] += 1

    def tally(wins: Counter[str]) -> str:
        if len(wins) == 1:
            return next(iter(wins))
        (first, most), *others = wins.most_common()
        shapes = "shape" if most == 1 else "shapes"
        return ", ".join([f"{first} ({most} {shapes})", *(f"{name} ({count})" for name, count in others)])

    return "; ".join(f"{operation}: {tally(wins)}" for operation, wins in winners.items())
