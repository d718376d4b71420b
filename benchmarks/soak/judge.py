"""Whether each request ended as it should: in the right answer, or in an error that has a cause."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks.soak.client import Attempt, Choice
from benchmarks.soak.quiet import Answer, Nudges
from benchmarks.soak.traffic import BadCase, Case

TIE = 0.05
"""The most by which rounding may move a logit between one shape of batch and another."""

_MOST_TIES = 3  # in one choice
_LOOK_BACK = 4  # tokens before the texts part, since other tokens may have spelt the same characters

Oracle = Callable[[Case, int, Nudges], Answer]


@dataclass(frozen=True)
class Period:
    start: float
    end: float

    def meets(self, attempt: Attempt) -> bool:
        return attempt.sent <= self.end and self.start <= attempt.ended


@dataclass
class History:
    """What was done to the server."""

    outages: list[Period] = field(default_factory=list)  # from each kill until the server was ready again
    reigns: list[tuple[str, Period]] = field(default_factory=list)  # from asking for a model until the next was loaded


@dataclass
class Judge:
    oracles: Mapping[str, Oracle]  # by the model's name
    history: History
    choices: int = 0  # that were compared
    ties: int = 0  # of those, how many are right only by a near tie
    drift: float = 0.0  # the largest difference of a logprob

    def fault(self, attempt: Attempt) -> str | None:
        case = attempt.case
        if attempt.end == "hung":
            return "it hung"
        if attempt.end == "broken":
            return f"its reply is broken: {attempt.message}"
        if attempt.end == "error" and not self._explained(attempt):
            return f"it got an error without a cause: {attempt.status}, {attempt.message}"
        if isinstance(case, BadCase):
            return None if attempt.end == "error" else "a bad request was accepted"
        return self._wrong(attempt, case) if attempt.choices or attempt.end == "answer" else None

    def _explained(self, attempt: Attempt) -> bool:
        if isinstance(attempt.case, BadCase) and attempt.status == 400:
            return attempt.case.cause in attempt.message
        # A stream that has begun has the status 200.
        unavailable = attempt.status in (200, 503) and "engine" in attempt.message
        return unavailable and any(outage.meets(attempt) for outage in self.history.outages)

    def _wrong(self, attempt: Attempt, case: Case) -> str | None:
        """What arrived before an error or a disconnect must be right too."""
        if not any(name == attempt.model and period.meets(attempt) for name, period in self.history.reigns):
            return f"it was answered by {attempt.model}, which was not the loaded model"
        assert attempt.model is not None
        finished = {index for index, choice in attempt.choices.items() if choice.reason}
        if attempt.end == "answer" and finished != set(range(len(case.prompts) * case.n)):
            return f"it ended with only the choices {sorted(finished)} finished"
        count = 0
        for index, choice in attempt.choices.items():
            answer = self._nearest(self.oracles[attempt.model], case, index, choice)
            if not _agrees(choice, answer):
                return f"choice {index} is {choice.text!r} ({choice.reason}), not {answer.text!r} ({answer.reason})"
            if case.logprobs and choice.reason and len(choice.logprobs) != len(answer.logprobs):
                return f"choice {index} has {len(choice.logprobs)} logprobs, not {len(answer.logprobs)}"
            drift = max((abs(a - b) for a, b in zip(choice.logprobs, answer.logprobs, strict=False)), default=0)
            self.drift = max(self.drift, drift)
            if drift > TIE:
                return f"a logprob of choice {index} is off by {drift:.3f}"
            count += answer.count
        if attempt.end == "answer" and attempt.tokens != count:
            return f"its usage has {attempt.tokens} completion tokens, not {count}"
        return None

    def _nearest(self, oracle: Oracle, case: Case, index: int, choice: Choice) -> Answer:
        """The quiet answer, or one that follows from lowering a few logits by at most `TIE`, if that agrees."""
        self.choices += 1
        first = answer = oracle(case, index, ())
        nudges: Nudges = ()
        while not _agrees(choice, answer):
            if (
                len(nudges) == _MOST_TIES
                or (better := _past_a_tie(oracle, case, index, choice, answer, nudges)) is None
            ):
                return first
            answer, nudges = better
        self.ties += bool(nudges)
        return answer


def _agrees(choice: Choice, answer: Answer) -> bool:
    if choice.reason is None:
        return answer.text.startswith(choice.text)
    return (choice.text, choice.reason) == (answer.text, answer.reason)


def _common(choice: Choice, answer: Answer) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, choice.text, answer.text)))


def _past_a_tie(
    oracle: Oracle, case: Case, index: int, choice: Choice, answer: Answer, nudges: Nudges
) -> tuple[Answer, Nudges] | None:
    """A nudge acts at every position, so the smallest that helps is taken."""
    common = _common(choice, answer)
    at = sum(start <= common for start in answer.starts)
    ahead = max(map(len, case.stop), default=0)  # the token that differs may be inside a stop string
    suspects = set(answer.tokens[max(at - _LOOK_BACK, 0) : at + ahead]).difference(token for token, _ in nudges)
    for size in (TIE / 64, TIE / 8, TIE):
        for token in sorted(suspects):
            tried = (*nudges, (token, -size))
            other = oracle(case, index, tried)
            if _agrees(choice, other) or _common(choice, other) > common:
                return other, tried
    return None
