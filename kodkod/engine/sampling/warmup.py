"""Runs every stage of sampling once. CUDA loads a kernel at its first launch, which would delay the first request."""

import itertools
import logging
from dataclasses import replace

import torch

from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.types import Request, Sampling

logger = logging.getLogger(__name__)

_EVERY_STAGE = Sampling(
    temperature=0.7,
    top_p=0.9,
    min_p=0.05,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    logit_bias=((0, 1.0),),
)
_TOP_KS = (0, 20, 100)
"""Without top-k the whole row is sorted. With it, torch picks a kernel by k, as it does by the number of rows."""


def warm_up(seats: int, vocab_size: int, known: int, device: torch.device) -> None:
    """The arguments are those of `Sampler`. It works on a sampler of its own, so no request can see a trace of it."""
    try:
        sampler = Sampler(seats, vocab_size, known, device)
        for epoch, (rows, top_k) in enumerate(itertools.product({1, seats}, _TOP_KS)):
            logits = torch.arange(vocab_size, dtype=torch.float32, device=device).repeat(rows, 1)[:, :known]
            sampling = replace(_EVERY_STAGE, top_k=top_k)
            tokens = sampler.sample(logits, [_seated(seat, sampling, epoch) for seat in range(rows)])
            Readout(logits, torch.cat([tokens[:1], tokens[1:]]), alternatives=5).wait()  # joined as for scoring
    except torch.OutOfMemoryError:
        logger.warning("The GPU lacks the memory to sample a full batch. Lower max_batch_size or cache_size.")


def _seated(seat: int, sampling: Sampling, epoch: int) -> Sequence:
    sequence = Sequence(Request(seat, (0,), sampling=sampling), max_seq_len=3)
    sequence.tokens.append(0)  # for the penalties to count
    sequence.seat, sequence.epoch = seat, epoch
    return sequence
