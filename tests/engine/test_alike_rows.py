"""A lone sequence's logits have the same bits with drafts as without, as far as `Transformer.alike_rows` says."""

import itertools
from array import array

import pytest
import torch

from kodkod.engine.runner.runner import Runner
from kodkod.engine.schedule.plan import Span, StepPlan
from kodkod.protocol.types import Adapter, CacheMode
from tests import tiny
from tests.engine import forward
from tests.engine.lora import adapters

PROMPT = 57  # so that runs cross the end of a page and of a KV tile


def logits_in_runs(runner, runs):
    """Of the same tokens after the same prompt, whatever the lengths of the `runs`."""
    tokens, pages = [3 + 7 * at % 250 for at in range(PROMPT + sum(runs))], array("i", [2, 1])

    def step(start, end, drafted):
        span = Span(0, 0, start, end, tokens[start:end], None, pages, range(0), True, drafted)
        return runner.forward(StepPlan([span], decodes=int(start > 0))).to("cpu", copy=True)

    step(0, PROMPT, 0)
    ends = itertools.accumulate(runs, initial=PROMPT)
    return torch.cat([step(start, end, end - start - 1) for start, end in itertools.pairwise(ends)])


def assert_alike(folder, rows, *, graphs=False, **options):
    model = forward.load(folder, max_seq_len=128, cache_size=128, max_batch_size=16, **options)
    assert model.alike_rows == rows
    with torch.inference_mode():
        runner = Runner(model, 16, 64, graphs)
        alone = logits_in_runs(runner, [1] * rows)
        assert alone.isfinite().all() and len(alone.unique(dim=0)) == rows
        for runs in ([rows], [2, 3, rows - 5], [rows - 3, 3]):
            assert torch.equal(logits_in_runs(runner, runs), alone), runs


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_on_a_cpu(tmp_path, kernels):
    folder = tiny.exl2(tmp_path / "model")
    adapter = Adapter(adapters.random_adapter(tmp_path / "lora", folder))
    assert_alike(folder, 16, kernels=kernels, cache_mode=CacheMode(4, 4), adapters=(adapter,))
