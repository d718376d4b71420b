"""A model's figures at each position of the text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.commands.eval.forward import MEMORY_ADVICE, load_subject, log_probabilities
from kodkod.commands.eval.spool import Spool
from kodkod.commands.eval.subject import EvalSubject
from kodkod.engine.devices.oom import is_out_of_memory, release_memory
from kodkod.errors import OutOfMemory
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.choice.results import STANDARD
from kodkod.system.progress import Bars, no_bars

_LARGEST_LOSS = 700.0  # its exponential is still a float, and so valid JSON


@dataclass(frozen=True)
class Scores:
    losses: Tensor  # float64 [rows, length - 1]: minus the log-probability of each next token
    kl: Tensor | None  # float64 [rows, length]
    agrees: Tensor | None  # bool [rows, length]: both models have the same likeliest token
    candidates: tuple[str, ...] = ()  # the winners of the load's contests, besides the standard

    @property
    def perplexity(self) -> float:
        return math.exp(min(float(self.losses.mean()), _LARGEST_LOSS))


@torch.inference_mode()
def score(
    subject: EvalSubject,
    rows: Sequence[list[int]],
    *,
    record: Spool | None = None,
    against: Spool | None = None,
    bars: Bars = no_bars,
) -> Scores:
    """Loads a model, runs it and frees it. A reference fills `record`, and others are compared `against` that."""
    try:
        with Contests(int8=subject.options.int8_prefill).held() as contests:
            scores = _score(_pieces(subject, rows, bars), torch.tensor(rows), record, against)
        winners = {choice.winner for choice in contests.decided.values()}
        return replace(scores, candidates=tuple(sorted(winners - {STANDARD})))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"Memory ran out while {subject.folder} was being scored. {MEMORY_ADVICE}") from error
    finally:
        release_memory()


def _pieces(subject: EvalSubject, rows: Sequence[list[int]], bars: Bars) -> Iterator[tuple[int, int, Tensor]]:
    length = len(rows[0])
    with bars("Loading") as progress:
        model = load_subject(subject, length, progress)
    with bars("Scoring") as progress:
        for row, start, logprobs in log_probabilities(subject, model, rows):
            yield row, start, logprobs
            progress(row * length + start + len(logprobs), len(rows) * length)


def _score(
    pieces: Iterator[tuple[int, int, Tensor]], ids: Tensor, record: Spool | None, against: Spool | None
) -> Scores:
    """Reduce log-probabilities to figures for each position. `ids` is int64 [rows, length]."""
    losses, kl = torch.zeros(2, *ids.shape, dtype=torch.float64)
    agrees = torch.zeros(ids.shape, dtype=torch.bool)
    following = ids.roll(-1, 1)  # a row's last position has no next token, and its loss is dropped
    for row, start, logprobs in pieces:
        here = row, slice(start, start + len(logprobs))
        losses[here] = -logprobs.gather(1, following[here].to(logprobs.device)[:, None])[:, 0]
        if record is not None:
            record.append(logprobs)
        if against is not None:
            expected = against.read(row * ids.shape[1] + start, len(logprobs))
            kl[here], agrees[here] = _compare(expected.to(logprobs.device), logprobs.float())
    return Scores(losses[:, :-1], None, None) if against is None else Scores(losses[:, :-1], kl, agrees)


def _compare(reference: Tensor, model: Tensor) -> tuple[Tensor, Tensor]:
    """KL(reference || model) and top-1 agreement, each [n], over the tokens that both float32 [n, any] have.

    Both have been rounded alike, so a model is exactly 0 from itself. Normalising again undoes most of that rounding.
    """
    shared = min(reference.shape[1], model.shape[1])
    reference, model = (each[:, :shared].double().log_softmax(-1) for each in (reference, model))
    return (reference.exp() * (reference - model)).sum(-1).clamp(min=0), reference.argmax(-1) == model.argmax(-1)
