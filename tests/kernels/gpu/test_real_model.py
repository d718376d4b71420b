"""A real model on the tuned backend. Its first token has massive activations, which random weights never give."""

import pytest
import torch

from kodkod.engine.batch import Batch
from kodkod.engine.loading.loader import load_model
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.checks.dense import synthetic_step
from kodkod.protocol.types import PAGE_SIZE, LoadOptions
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer
from tests.kernels.device import DEVICE


def logprobs(folder, tokens, device, kernels):
    (segment,) = load_model(LoadOptions(folder, max_seq_len=64, devices=(str(device),), kernels=kernels)).segments
    ids = torch.tensor(tokens, dtype=torch.int32, device=device)
    rows = torch.arange(len(tokens), dtype=torch.int32, device=device)
    return segment(None, Batch(ids, synthetic_step(len(tokens), 0, PAGE_SIZE, device), rows)).log_softmax(-1).cpu()


@pytest.mark.slow
@pytest.mark.gpu
def test_fused_layers_stay_close_to_the_float32_reference(tmp_path):
    folder = tmp_path / "model"
    convert_fast(fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct")), folder, 4.2)
    tokens = Tokenizer(folder).encode("<|im_start|>user\nThe capital of France is", add_bos=False)
    expected = logprobs(folder, tokens, torch.device("cpu"), "reference")
    got = logprobs(folder, tokens, DEVICE, "tuned")
    assert (expected.exp() * (expected - got)).sum(-1).max() < 1e-4
