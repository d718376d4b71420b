"""How lookup extends or replaces a head's guesses."""

import itertools

import pytest

from kodkod.engine.draft.combined import HeadAndLookup
from kodkod.engine.draft.ngram import NgramLookup
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import Request

TEXT = tuple(range(100, 160))


def drafted(proposer, sequence, guesses):
    proposer.receive(sequence, guesses)
    length = len(list(itertools.islice(proposer.chances(sequence, False), 6)))
    return proposer.propose({sequence: length})[sequence]


@pytest.mark.parametrize(
    ("end", "guesses", "draft"),
    [
        pytest.param((1,), [2, 3], [2, 3], id="no match"),
        pytest.param(TEXT[:2], [102, 103], [102, 103, 104, 105, 106, 107], id="they agree"),
        pytest.param((1,), [110, 111], [110, 111, 112, 113, 114, 115], id="the guesses begin a match"),
        pytest.param(TEXT[:2], [102, 7, 8], [102, 7, 8], id="a short match gives way"),
        pytest.param(TEXT[:30], [130, 7, 8], [130, 131, 132, 133, 134, 135], id="a long match replaces"),
    ],
)
def test_a_draft(end, guesses, draft):
    sequence = Sequence(Request(0, (*TEXT, *end)), 999)
    assert drafted(HeadAndLookup(NgramLookup(2), 15), sequence, guesses) == draft


def test_a_block_that_the_reply_has_passed_is_not_proposed():
    proposer, sequence = HeadAndLookup(NgramLookup(2), 15), Sequence(Request(0, TEXT), 999)
    proposer.receive(sequence, [1, 2])
    sequence.tokens.append(1)
    assert not list(proposer.chances(sequence, False))


def test_a_head_that_wins_its_disputes_is_believed():
    proposer, drafts = HeadAndLookup(NgramLookup(2), 15), []
    for _ in range(20):
        sequence = Sequence(Request(0, (*TEXT, *TEXT[:30])), 999)
        drafts.append(drafted(proposer, sequence, [7, 8])[:2])
        sequence.tokens += [7, 8, 9]
        proposer.receive(sequence, [1])
        proposer.forget(sequence)
    assert (drafts[0], drafts[-1]) == ([130, 131], [7, 8])
