"""A lone sequence's logits have the same bits with drafts as without, as far as `Transformer.alike_rows` says."""

import itertools
from array import array
from functools import partial
from unittest import mock

import pytest
import torch

from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.plan import Span, StateExtras, StepPlan
from kodkod.kernels.choice.chooser import PIN_VARIABLE
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import Adapter, CacheMode, Drafting
from tests import families, tiny
from tests.engine import forward
from tests.engine.lora import adapters
from tests.kernels.device import SLOW_IF_VIRTUAL, marked, slow_if_virtual, wide

PROMPT = 57  # so that runs cross the end of a page and of a KV tile


def logits_in_runs(runner, runs, recurrent):
    """Of the same tokens after the same prompt, whatever the lengths of the `runs`."""
    tokens, pages = [3 + 7 * at % 250 for at in range(PROMPT + sum(runs))], array("i", [2, 1])
    applied = range(0)

    def step(start, end, drafted):
        nonlocal applied
        span = Span(0, 0, start, end, tokens[start:end], None, pages, range(0), True, drafted)
        if recurrent:  # a draft's records lie beside those of the last, which is accepted whole
            first = 0 if applied.start else 15
            recorded = range(first, first + drafted)
            span.states, span.state_extras = (min(start, 1), 1, *[0] * drafted), StateExtras(applied, recorded)
            applied = recorded
        return runner.forward(StepPlan([span], decodes=int(start > 0))).to("cpu", copy=True)

    step(0, PROMPT, 0)
    ends = itertools.accumulate(runs, initial=PROMPT)
    return torch.cat([step(start, end, end - start - 1) for start, end in itertools.pairwise(ends)])


def assert_alike(folder, rows, *, graphs=False, **options):
    model = forward.load(folder, max_seq_len=128, cache_size=128, max_batch_size=16, **options)
    assert model.alike_rows == rows
    with torch.inference_mode():
        logits = partial(logits_in_runs, Runner(model, 16, 64, graphs), recurrent=model.info.pools.states > 0)
        alone = logits([1] * rows)
        assert alone.isfinite().all() and len(alone.unique(dim=0)) == rows
        for runs in ([rows], [2, 3, rows - 5], [rows - 3, 3]):
            assert torch.equal(logits(runs), alone), runs


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_on_a_cpu(tmp_path, kernels):
    folder = tiny.exl2(tmp_path / "model")
    adapter = Adapter(adapters.random_adapter(tmp_path / "lora", folder))
    assert_alike(folder, 16, kernels=kernels, cache_mode=CacheMode(4, 4), adapters=(adapter,))


def on_a_card(folder, rows, **options):
    options = {"kernels": "tuned", "cache_mode": CacheMode(4, 4), "devices": ("cuda:0",)} | options
    # The self-checks would compile the kernels of every other size of step.
    with mock.patch("kodkod.engine.loading.loader.Kernels", partial(Kernels, self_check=False)):
        assert_alike(folder, rows, **options)


@pytest.mark.parametrize(
    "candidates", [wide("standard"), slow_if_virtual("fused-attention,equal-spans,prefetch,fp16-sums")]
)
def test_on_a_gpu_in_graphs(tmp_path, monkeypatch, candidates):
    monkeypatch.setenv(PIN_VARIABLE, candidates)
    on_a_card(tiny.exl2(tmp_path, num_hidden_layers=2), 16, graphs=True)


@marked(SLOW_IF_VIRTUAL)
def test_with_an_adapter_and_a_plain_head(tmp_path):
    folder = tiny.exl2(tmp_path / "model", tie_word_embeddings=True)
    on_a_card(folder, 16, adapters=(Adapter(adapters.random_adapter(tmp_path / "lora", folder)),))


@marked(SLOW_IF_VIRTUAL)
def test_in_exl3(tmp_path):
    on_a_card(tiny.exl3(tmp_path, num_hidden_layers=2), 8)


@marked(SLOW_IF_VIRTUAL)
def test_with_plain_experts_on_the_portable_kernels(tmp_path):
    on_a_card(families.build(tmp_path, "qwen3-moe"), 16, cache_mode=CacheMode(), kernels="portable")


@marked(SLOW_IF_VIRTUAL)
def test_with_a_recurrent_layer_and_gated_attention(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    families.quantized(tmp_path, "qwen3.5", "exl3", **heads, linear_num_value_heads=2)
    on_a_card(tmp_path, 8, draft=Drafting())


@pytest.mark.gpu
def test_the_reference_on_a_gpu_promises_nothing_even_with_adapters(tmp_path):
    folder = tiny.dense(tmp_path / "model")
    adapter = Adapter(adapters.random_adapter(tmp_path / "lora", folder))
    assert forward.load(folder, devices=("cuda:0",), max_seq_len=64, adapters=(adapter,)).alike_rows == 1
