"""A reply tells the masks along a draft, and is afterwards as if it had not been asked."""

import json
import random

import numpy as np
import pytest

from kodkod.engine.output.reply import Reply
from kodkod.protocol.types import Constraint, Reasoning, Request
from kodkod.text.grammar import Grammars, _Branch
from kodkod.text.tokenizer import Tokenizer
from tests import tiny

TOKENIZER = Tokenizer(tiny.TOKENIZER)
GRAMMARS = Grammars(TOKENIZER)
LIST = {"type": "array", "items": {"anyOf": [{"type": "boolean"}, {"$ref": "#"}]}, "minItems": 1}
TWINS = Constraint("lark", 'start: ("a" X "1" | "b" X "2")+\nX: /x+/')  # the same lexer's state, in two rules
BY_ID = Constraint("lark", f'start: ("a" <[{TOKENIZER.encode("z")[-1]}]> | "b" /[cd]+/)+')
RULES = {
    "schema": {"constraints": (Constraint("json_schema", json.dumps(LIST)),)},
    "twins": {"constraints": (TWINS,), "min_tokens": 9},
    "by id": {"constraints": (BY_ID,)},
    "no rollback": {"constraints": (Constraint("lark", 'start: (word "!")+\nword[max_tokens=3]: /[a-c]+/'),)},
    "either": {"constraints": (TWINS, Constraint("regex", "ax[a-c]{9}", instead=True))},
    "thoughts": {"constraints": (TWINS,), "reasoning": Reasoning("<think>", "</think>", open=True, budget=3)},
    "least length": {"min_tokens": 7},
}


def reply_for(rule):
    request = Request(0, (5,), 40, **rule)
    matcher = GRAMMARS.matcher(request.constraints) if request.constraints else None
    return Reply(request, 256, GRAMMARS.vocabulary, matcher)


def allowed(mask):
    if mask is None:
        return list(range(TOKENIZER.size))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def give(reply, token):
    reply.sequence.tokens.append(token)
    reply.take(token, None)


def walk(rule, start, count, rng):
    """Random tokens after `start`, and the mask after each, from a reply that is never asked to look ahead."""
    reply, tokens, masks = reply_for(rule), [], []
    for token in start:
        give(reply, token)
    while len(tokens) < count and reply.finished is None:
        tokens.append(rng.choice(allowed(reply.sequence.mask)))
        give(reply, tokens[-1])
        masks += [allowed(reply.sequence.mask)] * (reply.finished is None)
    return tokens, masks


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_masks_are_those_of_a_reply_that_takes_the_tokens(rule):
    rng, compared = random.Random(0), 0
    for _ in range(6):
        reply, taken = reply_for(rule), []
        while reply.finished is None and len(taken) < 14:
            guesses, masks = walk(rule, taken, rng.randint(1, 5), rng)
            assert list(map(allowed, reply.masks_ahead(guesses))) == masks
            compared += len(masks)
            kept = guesses[: rng.randint(0, len(masks))]
            for token in kept + walk(rule, taken + kept, 2, rng)[0]:
                give(reply, token)
                taken.append(token)
                plain = reply_for(rule)
                for each in taken:
                    give(plain, each)
                assert (allowed(reply.sequence.mask), reply.finished) == (allowed(plain.sequence.mask), plain.finished)
    assert compared > 15


def test_the_masks_stop_at_a_guess_that_cannot_be_drawn():
    assert len(reply_for(RULES["twins"]).masks_ahead(TOKENIZER.encode("ax2b", add_bos=False))) == 2


def test_a_mask_that_was_found_ahead_is_not_computed_again(monkeypatch):
    reply, guesses = reply_for(RULES["twins"]), TOKENIZER.encode("ax1b", add_bos=False)
    reply.masks_ahead(guesses)
    monkeypatch.setattr(_Branch, "mask", None)
    for token in guesses:
        give(reply, token)
    assert {TOKENIZER.decode([token]) for token in allowed(reply.sequence.mask)} == {"x"}
