"""A sampler outside an engine, over a vocabulary that is small enough to reason about."""

import itertools

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kodkod.engine.sampling.noise import Noise
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Request

CPU = torch.device("cpu")
VOCAB = 50
PROMPT, COMPLETION = (1, 2, 3, VOCAB + 2, 3, 4), (3, 4, 4, 4, 5, 3, 4)  # with an id that the tokenizer lacks
EPOCHS = itertools.count(1)


class Letters:
    """A tokenizer. Token 0 is special, 1 ends a reply, 2 has a newline, and the others are letters from "d" on."""

    special_ids, eos_ids = frozenset({0}), frozenset({1})

    def token_bytes(self, token):
        return {0: b"<s>", 1: b"</s>", 2: b".\n"}.get(token, bytes([97 + token]) if token < VOCAB else b"")

    def decode(self, ids):
        return b"".join(map(self.token_bytes, ids)).decode("latin-1")


def sampler(batch_slots=1, device=CPU, known=VOCAB):
    return Sampler(batch_slots, VOCAB + 6, known, device, Letters())


def running(batch_slot, sampling, completion=COMPLETION, prompt=PROMPT, allowed=None):
    sequence = Sequence(Request(batch_slot, prompt, sampling=sampling), len(prompt) + 1000)
    sequence.tokens += completion
    sequence.batch_slot, sequence.epoch, sequence.mask = batch_slot, next(EPOCHS), packed(allowed)
    return sequence


def packed(ids):
    """With a spare word, and with the bits beyond the vocabulary set, as a grammar's mask may have them."""
    if ids is None:
        return None
    number = sum(1 << token for token in {*ids, *range(VOCAB, 96)})
    return np.frombuffer(number.to_bytes(12, "little"), dtype=np.int32)


def random_logits(*shape, seed=0):
    return 2 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class _Finalists(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "argmax":
            self.scores = args[0]
        return func(*args, **(kwargs or {}))


def step(sampler, logits, sequences):
    """Sample and append as the engine does. Returns the tokens, and the scores, noise included, that they won with."""
    before = logits.clone()
    with _Finalists() as finalists:
        tokens, states, _ = sampler.sample(logits, sequences)
    assert torch.equal(logits, before), "the logprobs need the logits"
    for row, sequence in enumerate(sequences):
        sequence.tokens.append(int(tokens[row]))
        if states is not None:
            assert states.isfinite().all()
            sequence.states[len(sequence.tokens)] = states[row].tolist()
    return tokens.tolist(), finalists.scores


def noise(seed, position, size=VOCAB):
    return Noise(size, CPU).draw([(seed, position)])[0].double()
