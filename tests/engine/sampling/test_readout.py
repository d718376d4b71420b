"""The logprobs that a step's readout brings to the host."""

import pytest
import torch

from kodkod.engine.sampling.readout import Readout


def test_rows_keep_their_places_across_blocks():
    logits, tokens = torch.randn(150, 40), torch.randint(40, (150,), dtype=torch.int32)
    rows, expected = Readout(logits, tokens, 2).wait(), logits.double().log_softmax(1)
    for row, token in enumerate(tokens.tolist()):
        found = rows.logprob(row, 2)
        assert found.logprob == pytest.approx(float(expected[row, token]), abs=1e-5)
        assert [each for each, _ in found.top] == expected[row].argsort(descending=True)[:2].tolist()
