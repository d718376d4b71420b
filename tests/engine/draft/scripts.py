"""Scripted models that repeat themselves with lapses, and engines over them whose steps take scripted times."""

from dataclasses import replace
from functools import cache

import torch

from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Transformer
from kodkod.protocol.types import Drafting, Finished, LoadOptions, ModelInfo
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import ScriptedSegment

TOKENIZER = Tokenizer(tiny.TOKENIZER)
PHRASE = tuple(TOKENIZER.encode("The quick brown fox jumps."))


@cache
def _noises():
    return torch.randn(1009, tiny.VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def repeating(lead=6.0, size=tiny.VOCAB_SIZE, blur=0.0):
    """Leans by `lead` towards the next token of `PHRASE`, over noise that depends on the whole context. A draft
    model's `blur` adds noise of its own."""

    def script(context):
        noises, key = _noises(), hash(tuple(context))
        logits = noises[key % len(noises)] + blur * noises[key // 7 % len(noises)]
        logits[PHRASE[len(context) % len(PHRASE)]] += lead
        logits[tiny.EOS] = -20
        return logits[:size]

    return script


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class TimedSegment(ScriptedSegment):
    """A step of so many tokens moves the clock by `cost(tokens)`."""

    def __init__(self, script, info, clock, cost):
        super().__init__(script, info)
        self._clock, self._cost = clock, cost

    def __call__(self, hidden, batch):
        self._clock.now += self._cost(len(batch.tokens))
        return super().__call__(hidden, batch)


def drafting_engine(script, draft=None, guesser=None, *, cost=None, draft_cost=None, draft_info=None, **options):
    """An engine, its segment and the draft model's. `guesser` is the script of a draft model."""
    clock, overlap = Clock(), options.pop("overlap", False)
    info = ModelInfo(options.pop("max_seq_len", 256), options.pop("cache_size", 1024), tiny.VOCAB_SIZE, "scripted")
    segment, helper, small = TimedSegment(script, info, clock, cost or (lambda tokens: 1)), None, None
    if guesser is not None:
        own = replace(info, **draft_info or {})
        helper = TimedSegment(guesser, own, clock, draft_cost or (lambda tokens: 0.05))
        small, draft = Transformer(own, (helper,)), replace(draft or Drafting(), folder=tiny.TOKENIZER)
    options = LoadOptions(tiny.TOKENIZER, draft=draft, **options)
    engine = Engine(Transformer(info, (segment,)), TOKENIZER, options, overlap=overlap, draft=small, clock=clock)
    return engine, segment, helper


def outcome(reply):
    """All that drafting must leave as it is."""
    assert isinstance(reply.end, Finished), reply.end
    return reply.scored, reply.outputs, replace(reply.end, drafts=None, cached_tokens=0)


def totals(replies):
    """The drafted tokens that were accepted, and rejected."""
    return tuple(map(sum, zip(*(reply.end.drafts for reply in replies), strict=True)))
