"""Whole checkpoints from the real converters, on the Triton tiers."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.engine.core import Engine
from kodkod.engine.loader import load_model
from kodkod.engine.tokenizer import Tokenizer
from kodkod.engine.types import LoadOptions, Output, PromptScored, Request, Sampling
from tests.kernels.device import DEVICE, slow_if_interpreted
from tests.vectors import VECTORS


@pytest.mark.parametrize("tier", ["tuned", pytest.param("portable", marks=pytest.mark.slow)])
@pytest.mark.parametrize("converter", [slow_if_interpreted("exl2"), slow_if_interpreted("exl3")])
def test_expected_logprobs_and_tokens(converter, tier):
    folder = VECTORS / converter / "tiny-llama"
    expected = load_file(folder / "expected.safetensors")
    ids, logprobs = expected["input_ids"][0], expected["logits"][0].log_softmax(-1)
    options = LoadOptions(folder, max_seq_len=64, devices=(str(DEVICE),), kernels=tier)
    engine, events = Engine(load_model(options), Tokenizer(folder), options), []
    engine.submit(Request(0, tuple(ids[:-2].tolist()), 2, Sampling(temperature=0), logprobs=0, score_prompt=True))
    while engine.busy:
        events += engine.step()
    got = [entry for event in events if isinstance(event, PromptScored | Output) for entry in event.logprobs]
    assert [entry.token for entry in got] == ids[1:].tolist()
    wanted = logprobs[torch.arange(len(ids) - 1), ids[1:]]
    assert (torch.tensor([entry.logprob for entry in got]) - wanted).abs().max() < 0.1
