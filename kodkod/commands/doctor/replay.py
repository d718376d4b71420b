"""Holds graph replay to eager steps, on a tiny model that goes through the real loader, runner and engine."""

import random
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from kodkod.commands.doctor.reference import compare_rows
from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Segment, Transformer
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.protocol.types import PAGE_SIZE, CacheMode, Failed, KernelChoice, LoadOptions, Output, Request, Sampling
from kodkod.system.logs import warnings_logged

_BATCH_SLOTS = 4
_PROMPTS = (3, 60, 20)  # the second crosses into a new page as it decodes


@dataclass(frozen=True)
class Setup:
    format: str
    cache_mode: str
    kernels: KernelChoice = "auto"


class _Counted:
    """A segment that counts how often its Python runs, which during a replay is never."""

    def __init__(self, segment: Segment) -> None:
        self.calls, self._segment = 0, segment

    def __getattr__(self, name: str) -> Any:
        return getattr(self._segment, name)

    def __call__(self, *arguments: Any) -> Tensor:
        self.calls += 1
        return self._segment(*arguments)


def check_replay(setup: Setup, device: torch.device) -> None:
    checkpoint = synthetic_checkpoint("tiny", setup.format, 4.0)
    options = LoadOptions(
        checkpoint.folder,
        max_seq_len=256,
        cache_size=512,
        cache_mode=CacheMode.parse(setup.cache_mode),
        chunk_size=128,
        max_batch_size=_BATCH_SLOTS,
        devices=(str(device),),
        kernels=setup.kernels,
    )
    with warnings_logged() as warnings:
        model = load_checkpoint(checkpoint, options)
        counted = _Counted(model.segments[0])
        model = replace(model, segments=(cast(Segment, counted),))

        def require_replay(steps_with_python: int) -> None:
            recorded = len(_PROMPTS) if counted.on_cpu_backend else 0  # a CPU records its first step of each size
            if steps_with_python > 1 + recorded:  # the 1 is the prefill
                raise Disagreement(f"decoding fell back to eager steps. {' '.join(warnings)}".strip())

        logits = []
        with torch.inference_mode():
            for graphs in (False, True):
                runner = Runner(model, _BATCH_SLOTS, options.chunk_size, graphs)
                counted.calls = 0
                logits.append(_forced_logits(runner, model))
        require_replay(counted.calls)
        compare_rows(logits[1], logits[0], 0.02, "a replayed row of logits")

        replies = []
        for overlap in (False, True):
            engine = Engine(model, synthetic_tokenizer(checkpoint), options, graphs=True, overlap=overlap)
            counted.calls = 0
            replies.append(_sampled_tokens(engine))
            require_replay(counted.calls)
    if replies[0] != replies[1]:
        raise Disagreement("overlapping the steps changes the sampled tokens")


def _prompts(vocab_size: int) -> list[tuple[int, ...]]:
    source = random.Random(0)
    return [tuple(source.choices(range(vocab_size), k=length)) for length in _PROMPTS]


def _forced_logits(runner: Runner, model: Transformer) -> Tensor:
    """Logits of sequences that end at different times, and so use each bucket. Fixed tokens make near ties harmless."""
    scheduler, steps = Scheduler(model.info.cache_size // PAGE_SIZE, 128, _BATCH_SLOTS), []
    for key, prompt in enumerate(_prompts(model.info.vocab_size)):
        scheduler.add(Sequence(Request(key, prompt, 4 + 3 * key), model.info.max_seq_len))
    while (plan := scheduler.plan()).spans:
        steps.append(runner.forward(plan).to("cpu", copy=True))
        for span in plan.spans:
            sequence = scheduler.owner(span)
            assert sequence is not None
            sequence.tokens.append(span.end)
            if len(sequence.tokens) == sequence.limit:
                scheduler.remove(sequence)
    return torch.cat(steps)


def _sampled_tokens(engine: Engine) -> dict[int, list[int]]:
    """Samples sequences that end together, so every step has the same shape and bits with overlap and without."""
    tokens: dict[int, list[int]] = {}
    for key, prompt in enumerate(_prompts(engine.info.vocab_size)):
        sampling = Sampling(temperature=0.8 * key, top_k=20 * key, top_p=0.9, repetition_penalty=1.1, seed=key)
        engine.submit(Request(key, prompt, 8, sampling))
    while engine.busy:
        for event in engine.step():
            if isinstance(event, Failed):
                raise Disagreement(event.message)
            if isinstance(event, Output):
                tokens.setdefault(event.id, []).extend(event.tokens)
    return tokens
