"""What a run's cards chose, in the form of the report."""

from kodkod.commands.bench.report import CandidateTiming, ContestResult
from kodkod.kernels.choice.contests import Contests


def choices_of(contests: Contests) -> list[ContestResult]:
    return [
        ContestResult(
            str(entry.device),
            choice.operation,
            choice.shape,
            choice.winner,
            [CandidateTiming(trial.candidate, trial.seconds, trial.skipped) for trial in choice.trials],
        )
        for entry, choice in contests.decided.items()
    ]
