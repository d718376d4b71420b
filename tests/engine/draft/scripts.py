"""Scripted models that repeat themselves with lapses, and engines over them whose steps take scripted times."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from kodkod.engine.core import Engine
from kodkod.engine.draft.dice import pick
from kodkod.engine.draft.drafter import ANY_ROWS
from kodkod.engine.draft.head import DraftHead
from kodkod.engine.layers.model import Transformer
from kodkod.engine.sampling.noise import token_words
from kodkod.protocol.types import Drafting, Finished, LoadOptions, ModelInfo
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import ScriptedSegment

TOKENIZER = Tokenizer(tiny.TOKENIZER)
PHRASE = tuple(TOKENIZER.encode("The quick brown fox jumps."))
_WORDS = token_words(tiny.VOCAB_SIZE, torch.device("cpu"))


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


class ScriptedHead(DraftHead):
    """Guesses by a script, from what a real head would have: the drawn tokens, and which of them count."""

    depths = (1, 2, 3, 5)

    def __init__(self, script, price=0.05):
        self.calls, self.clock = [], Clock()
        self._script, self._price = script, price

    def cost(self, depth):
        return self._price * depth

    def guess(self, step, depth):
        self.calls.append(depth)
        self.clock.now += self.cost(depth)
        blocks, first = [], 0
        sampling = [pair for pair in zip(step.plan.spans, step.owners, strict=True) if pair[0].samples]
        for (span, owner), last, dice in zip(sampling, step.last_rows.tolist(), step.dice, strict=True):
            context = [*(owner.tokens if owner else ()), *step.tokens[first : last + 1].tolist()]
            for die in dice:
                if not isinstance(answer := self._script(context), int):
                    answer = int(pick(answer[None], _WORDS[: len(answer)], die[None]))
                context.append(answer)
            blocks.append(context[-depth:])
            first += span.sampled_rows
        return torch.tensor(blocks, dtype=torch.int32)


@dataclass(frozen=True)
class _Model(Transformer):
    alike_rows: int = ANY_ROWS


def drafting_engine(script, draft=None, guesser=None, *, cost=None, draft_cost=None, draft_info=None, **options):
    """An engine, its segment and the draft model's. `guesser` is the script of a draft model."""
    clock, overlap, head = Clock(), options.pop("overlap", False), options.pop("head", None)
    info = ModelInfo(options.pop("max_seq_len", 256), options.pop("cache_size", 1024), tiny.VOCAB_SIZE, "scripted")
    segment, helper, small = TimedSegment(script, info, clock, cost or (lambda tokens: 1)), None, None
    if guesser is not None:
        own = replace(info, **draft_info or {})
        helper = TimedSegment(guesser, own, clock, draft_cost or (lambda tokens: 0.05))
        small, draft = Transformer(own, (helper,)), replace(draft or Drafting(), folder=tiny.TOKENIZER)
    if head is not None:
        head.clock = clock
    model = _Model(info, (segment,), alike_rows=options.pop("alike_rows", ANY_ROWS))
    options = LoadOptions(tiny.TOKENIZER, draft=draft, **options)
    return Engine(model, TOKENIZER, options, overlap=overlap, draft=small, head=head, clock=clock), segment, helper


def outcome(reply):
    """All that drafting must leave as it is."""
    assert isinstance(reply.end, Finished), reply.end
    return reply.scored, reply.outputs, replace(reply.end, drafts=None, cached_tokens=0, restored_tokens=0)


def totals(replies):
    """The drafted tokens that were accepted, and rejected."""
    return tuple(map(sum, zip(*(reply.end.drafts for reply in replies), strict=True)))
