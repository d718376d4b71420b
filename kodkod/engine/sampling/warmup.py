"""Runs every stage of sampling once. CUDA loads a kernel at its first launch, which would delay the first request."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kodkod.engine.sampling.params import Ahead
from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.sampling.table import PENALTIES, SAMPLERS, SKEW
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Request, Sampling
from kodkod.text.tokenizer import Tokenizer

_EXAMPLES: dict[str, Any] = {
    name: value for sampler in (*PENALTIES, *SAMPLERS, SKEW) for name, value in sampler.fields.items()
}
_USUAL = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_COMMON = Sampling(logit_bias=((0, 1.0),), **{name: _EXAMPLES[name] for name in _USUAL})
_TOP_KS = (0, 20, 100)
"""Without top-k the whole row is sorted. With it, torch picks a kernel by k, as it does by the number of rows."""

_THE_REST = Sampling(
    penalty_range=2, dry_multiplier=1.0, xtc_probability=1.0, mirostat=True, adaptive_target=0.5, **_EXAMPLES
)


def warm_up_sampler(batch_slots: int, vocab_size: int, known: int, device: torch.device, tokenizer: Tokenizer) -> None:
    """Run every stage on a throwaway `Sampler` with these arguments, so that no request can see a trace of it."""
    batches = [[replace(_COMMON, top_k=top_k)] * rows for rows, top_k in itertools.product({1, batch_slots}, _TOP_KS)]
    batches += [[_THE_REST], [_THE_REST] * (batch_slots - 1) + [Sampling()]]  # on a whole batch, and on part of one
    sampler = Sampler(batch_slots, vocab_size, known, device, tokenizer)
    for epoch, batch in enumerate(batches):
        logits = torch.arange(vocab_size, dtype=torch.float32, device=device).repeat(len(batch), 1)[:, :known]
        tokens, states, _ = sampler.sample(logits, [_running(*each, epoch, known) for each in enumerate(batch)])
        Readout(logits, torch.cat([tokens[:1], tokens[1:]]), 5, states).wait()  # joined as for scoring
    drafted = _running(0, _THE_REST, len(batches), known)
    sampler.sample(logits[:1].expand(2, -1), [drafted, drafted], [Ahead(), Ahead((0,))])


def _running(batch_slot: int, sampling: Sampling, epoch: int, known: int) -> Sequence:
    sequence = Sequence(Request(batch_slot, (0, 0), sampling=sampling), max_seq_len=4)
    sequence.tokens.append(0)  # for the penalties to count
    sequence.batch_slot, sequence.epoch = batch_slot, epoch
    if sampling is _THE_REST:
        sequence.mask = np.full(known // 32 + 1, -1, dtype=np.int32)
    return sequence
