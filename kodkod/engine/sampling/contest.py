"""Lets the card choose between torch's operations and the fused launches for sampling."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kodkod.engine.sampling.params import Ahead
from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.kernels.checks.comparison import Tolerance, check_results
from kodkod.kernels.choice.chooser import STANDARD, Chooser, Prepare
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.protocol.types import Request, Sampling

if TYPE_CHECKING:
    from kodkod.engine.sampling.fused import FusedDraws

FUSED = "fused-sampling"

_CHAT = Sampling(0.7, top_p=0.9, min_p=0.05, repetition_penalty=1.1)
_GREEDY = Sampling(temperature=0.0)
_CHECKED = (  # hot enough that a wrong cut or a lost penalty gives other tokens
    _GREEDY,
    Sampling(temperature=2.0),
    Sampling(4.0, top_k=5),
    Sampling(2.0, top_p=0.3),
    Sampling(4.0, top_k=40, top_p=0.5, temperature_last=True),
    Sampling(4.0, min_p=0.5),
    replace(_GREEDY, logit_bias=((0, 30.0),), repetition_penalty=1.2, frequency_penalty=9.0, presence_penalty=2.0),
    _CHAT,
)
_AVOIDING = replace(_GREEDY, frequency_penalty=30.0)
_CHECKED_STEPS = 3
_TIMED_ROWS = 8


def choose_sampling(sampler: Sampler, rows: int, resident: Tensor | None, chooser: Chooser) -> None:
    """Gives a sampler on a GPU the fused launches for up to `rows` rows, if they are right and faster.

    `resident`, float32 [rows, vocab_size], is where replays of the model leave their logits. It is overwritten.
    """
    from kodkod.engine.sampling.fused import FusedDraws  # only now, as it imports Triton
    from kodkod.kernels.gpu.sampling.workspace import MOST_TOKENS

    if sampler.known > MOST_TOKENS:
        return
    fused = cache(partial(FusedDraws, rows, sampler.known, sampler.counts, resident))
    trial = _Trial(sampler, resident)

    def prepare() -> Work:
        trial.check(fused())
        return trial.timed(fused())

    candidates: dict[str, Prepare] = {STANDARD: partial(trial.timed, None), FUSED: prepare}
    chosen = chooser.choose("sampling", f"{sampler.known} tokens", candidates, eager=True)
    sampler.fused = fused() if chosen == FUSED else None


class _Trial:
    """Samples for made-up sequences. Their epochs are negative, so the sampler takes no request for one of them."""

    def __init__(self, sampler: Sampler, resident: Tensor | None) -> None:
        self._sampler, self._resident = sampler, resident
        self._rows = min(len(sampler.counts.table), _TIMED_ROWS)
        self._epochs = itertools.count(-1, -1)

    @cached_property
    def _logits(self) -> Tensor:
        known = self._sampler.known
        values = torch.from_numpy(3 * np.random.default_rng(0).standard_normal((self._rows, known), dtype=np.float32))
        if self._resident is None:
            return values.to(self._sampler.device)
        return self._resident[: self._rows, :known].copy_(values)

    def check(self, fused: "FusedDraws") -> None:
        """Raises unless the launches draw what torch's operations do."""
        check_results(lambda: [self._tokens(fused)], [self._tokens(None)], Tolerance(worst=0.0))

    def timed(self, fused: "FusedDraws | None") -> Work:
        batches = [self._batch(samplings) for samplings in ([_GREEDY], [_CHAT], [_CHAT] * self._rows)]

        def work() -> None:
            for batch in batches:
                self._sample(fused, batch)

        return work

    def _tokens(self, fused: "FusedDraws | None") -> Tensor:
        drawn = []
        for start in range(0, len(_CHECKED), self._rows):
            batch = self._batch(_CHECKED[start : start + self._rows])
            for step in range(_CHECKED_STEPS):
                drawn += (tokens := self._sample(fused, batch).wait().tokens)
                for sequence, token in zip(batch, tokens, strict=True):
                    sequence.tokens.append(token)
                    sequence.mask = np.full(self._sampler.known // 32 + 1, 0x55555555 | step, dtype=np.int32)
        drafted = self._batch([_AVOIDING])  # whose best token is penalized only in the row that has guessed it
        for guesses in ((), (int(self._logits[0].argmax()),)):
            drawn += self._sample(fused, drafted, [Ahead(guesses)]).wait().tokens
        return torch.tensor(drawn).unsqueeze(1)

    def _sample(self, fused: "FusedDraws | None", batch: list[Sequence], ahead: list[Ahead] | None = None) -> Readout:
        self._sampler.fused, logits = fused, self._logits[: len(batch)]
        tokens, states, sums = self._sampler.sample(logits, list(batch), ahead)
        return Readout(logits, tokens, None, states, sums)

    def _batch(self, samplings: Iterable[Sampling]) -> list[Sequence]:
        batch = []
        for batch_slot, sampling in enumerate(samplings):
            sequence = Sequence(Request(batch_slot, (0,), sampling=replace(sampling, seed=batch_slot)), max_seq_len=8)
            sequence.batch_slot, sequence.epoch = batch_slot, next(self._epochs)
            batch.append(sequence)
        return batch
