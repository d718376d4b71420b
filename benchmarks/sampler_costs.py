"""Times DRY against the length of the context, and each sampler against a common chat setting.

python -m benchmarks.sampler_costs [--json] [--turns N]

DRY's search is the host's work on any device. It is timed for a request's first token, which reads the whole context,
and for the tokens after it, on random words that follow Zipf's law and on its worst case, one repeated token. It fails
if ten times the context costs more than 15 times as much: a quadratic search would cost 100 times as much.

The samplers are timed whole, for one sequence on the CPU. On a GPU their arithmetic is the device's work.

Times are CPU seconds of one thread. A ratio is the median over the turns of the ratio within a turn.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from benchmarks.ahead_of_time import Launch, recording
from benchmarks.tracing import TorchLaunches
from benchmarks.turns import parse_with_turns
from kodkod.engine.sampling.fused import FusedDraws
from kodkod.engine.sampling.penalties.dry import Dry
from kodkod.engine.sampling.readout import Readout
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Request, Sampling
from kodkod.text.tokenizer import Tokenizer

_VOCABULARY = 49_152
_SHORT, _LONG = 3_200, 32_000
_STEPS = 32
_LIMIT = 15.0

_CHAT = Sampling(0.7, top_p=0.95, min_p=0.01, repetition_penalty=1.1, temperature_last=True, seed=1)
_DRY = replace(_CHAT, dry_multiplier=0.8, dry_sequence_breakers=("\n", ":", '"', "*"))
_ADDITIONS = {
    "penalty range of 2,048": replace(_CHAT, penalty_range=2048),
    "banned tokens": replace(_CHAT, banned_tokens=(11, 12, 97)),
    "DRY": _DRY,
    "top-n-sigma": replace(_CHAT, top_n_sigma=1.5),
    "smoothing": replace(_CHAT, smoothing_factor=0.3),
    "dynamic temperature": replace(_CHAT, min_temp=0.5, max_temp=1.5),
    "top-a": replace(_CHAT, top_a=0.2),
    "TFS": replace(_CHAT, tfs=0.95),
    "typical": replace(_CHAT, typical=0.9),
    "XTC": replace(_CHAT, xtc_probability=0.5),
    "Mirostat": replace(_CHAT, mirostat=True),
    "adaptive-P": replace(_CHAT, adaptive_target=0.5),
    "skew": replace(_CHAT, skew=1.0),
}


@dataclass(frozen=True)
class Ratio:
    name: str
    microseconds: float
    against_microseconds: float
    ratio: float


class _Words(Tokenizer):
    """Token 20, which is about one in 200, is a newline."""

    def __init__(self) -> None:
        self.eos_ids = self.special_ids = frozenset()
        self._spellings = [b"\n" if token == 20 else b" %d" % token for token in range(_VOCABULARY)]

    def token_bytes(self, token: int) -> bytes:
        return self._spellings[token]


def _zipf(length: int) -> list[int]:
    weights = 1 / np.arange(1, _VOCABULARY + 1)
    tokens: list[int] = np.random.default_rng(0).choice(_VOCABULARY, length, p=weights / weights.sum()).tolist()
    return tokens


def dry_seconds(text: list[int], context: int, tokenizer: Tokenizer) -> tuple[float, float]:
    """The cost of the first token, and the mean cost of the next ones. Any context ends with the same tokens."""
    tokens = text[-_STEPS - context : -_STEPS]
    started = time.thread_time()
    dry = Dry(_DRY, context + _STEPS, _VOCABULARY, tokenizer)
    dry.penalties(tokens)
    first = time.thread_time()
    for token in text[-_STEPS:]:
        tokens.append(token)
        dry.penalties(tokens)
    return first - started, (time.thread_time() - first) / _STEPS


def sample_seconds(sampler: Sampler, sampling: Sampling, prompt: list[int], epoch: int) -> float:
    """The mean cost of a token after the first."""
    logits = 3 * torch.randn(1, _VOCABULARY, generator=torch.Generator().manual_seed(0))
    sequence = Sequence(Request(0, tuple(prompt), sampling=sampling), 2 * len(prompt))
    sequence.batch_slot, sequence.epoch = 0, epoch
    times = []
    for _ in range(1 + _STEPS):
        tokens, states, _ = sampler.sample(logits, [sequence])
        sequence.tokens.append(int(tokens))
        if states is not None:
            sequence.states[len(sequence.tokens)] = states[0].tolist()
        times.append(time.thread_time())
    return (times[-1] - times[0]) / _STEPS


def _ratio(name: str, pairs: list[tuple[float, float]]) -> Ratio:
    timed, against = (round(1e6 * statistics.median(side), 1) for side in zip(*pairs, strict=True))
    return Ratio(name, timed, against, round(statistics.median(one / other for one, other in pairs), 2))


@torch.inference_mode()
def measure(turns: int) -> tuple[list[Ratio], list[Ratio]]:
    tokenizer, words = _Words(), _zipf(_LONG + _STEPS)
    growth = []
    for name, text in (("words", words), ("one repeated token", [7] * len(words))):
        timings = [[dry_seconds(text, context, tokenizer) for context in (_LONG, _SHORT)] for _ in range(turns)]
        for which, token in enumerate(("first token", "later token")):
            growth.append(_ratio(f"{name}, {token}", [(long[which], short[which]) for long, short in timings]))
    sampler = Sampler(1, _VOCABULARY, _VOCABULARY, torch.device("cpu"), tokenizer)
    additions, epochs, prompt = [], itertools.count(), words[:_SHORT]
    for name, sampling in _ADDITIONS.items():
        pairs = [
            (
                sample_seconds(sampler, sampling, prompt, next(epochs)),
                sample_seconds(sampler, _CHAT, prompt, next(epochs)),
            )
            for _ in range(turns)
        ]
        additions.append(_ratio(name, pairs))
    return growth, additions


class _Kernels(TorchLaunches):
    """Leaves out plain copies, which a GPU makes without a launch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and len({(each.dtype, each.shape) for each in args[:2]}) == 1:
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)


@torch.inference_mode()
def sampling_launches(vocabulary: int = 262_144) -> tuple[list[Launch], int]:
    """Triton's launches from a step's logits to what the host reads of them, and the count of those and torch's. The
    step is a reply's third, and its rows have each of the fused samplers between them."""
    everything = Sampling(0.7, 40, 0.9, 0.05, 1.1, 0.5, 0.5, ((7, 1.0),), seed=1, banned_tokens=(11,))
    batch: list[Sequence | None] = []
    for slot, sampling in enumerate((everything, _CHAT, Sampling(temperature=0.0))):
        batch.append(sequence := Sequence(Request(slot, (1, 2), sampling=sampling), 8))
        sequence.batch_slot, sequence.epoch = slot, slot
    sampler = Sampler(len(batch), vocabulary, vocabulary, torch.device("cpu"), _Words())
    sampler.fused, logits = (
        FusedDraws(len(batch), vocabulary, sampler.counts, None),
        torch.zeros(len(batch), vocabulary),
    )
    for token in range(3):
        with recording() as launches, _Kernels() as others:
            drawn = sampler.sample(logits, batch)
            Readout(logits, drawn.tokens, None, drawn.states, drawn.sums)
        for sequence in filter(None, batch):
            sequence.tokens.append(token)
    return launches, len(launches) + others.count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    arguments = parse_with_turns(parser, default=15)
    torch.set_num_threads(1)
    growth, additions = measure(arguments.turns)
    passed = all(row.ratio <= _LIMIT for row in growth)
    if arguments.json:
        tables = {"dry": [asdict(row) for row in growth], "samplers": [asdict(row) for row in additions]}
        print(json.dumps(tables | {"passed": passed}, indent=2))
    else:
        for title, rows in ((f"DRY at {_LONG} against {_SHORT}", growth), ("Added to a chat setting", additions)):
            print(f"{title:34}{'us':>10}{'Against':>10}{'Ratio':>8}")
            for row in rows:
                print(f"  {row.name:32}{row.microseconds:10.0f}{row.against_microseconds:10.0f}{row.ratio:8.2f}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
