"""A head that is right stays so on GPUs, over several devices, and under an adapter."""

import pytest

from kodkod.engine.core import Engine
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.runner.prefill_contest import PREFILL_GRAPHS
from kodkod.engine.runner.runner import Runner
from kodkod.kernels.choice.chooser import PIN_VARIABLE
from kodkod.protocol.types import Adapter, CacheMode, Sampling
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer
from tests.engine.draft.mtp.heads import LAG, lawful_prompt, right_head
from tests.engine.draft.mtp.test_accepted import (
    HEAD_ALONE,
    assert_all_accepted,
    assert_right_after_the_second_tier,
    engine_for,
    folder,  # noqa: F401
    request,
)
from tests.engine.draft.mtp.test_logits import with_head
from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.test_ranks import loaded, options_for
from tests.engine.scripted import run


def assert_serves(engine):
    """From all logits, across a page's end; then from the draft vocabulary, after a prefix hit and beside another."""
    assert_all_accepted(engine, request(lawful_prompt(121), 12), share=0.6)
    long = [request(lawful_prompt(length), 12, id=length) for length in (170, 186)]
    assert assert_all_accepted(engine, *long, share=0.6)[0].end.cached_tokens >= 64


@pytest.mark.slow
@pytest.mark.gpu
def test_on_a_gpu_in_graphs(tmp_path, caplog):
    convert_fast(right_head(tmp_path / "source"), tmp_path / "exl2", 8.0, 8)
    settings = {"cache_mode": CacheMode(8, 8), "max_seq_len": 256, "cache_size": 512, "chunk_size": 64}
    engine = engine_for(tmp_path / "exl2", devices=("cuda:0",), **settings)
    assert len(engine._drafter._head._chain._links) == 6  # for 1, 2 and 3 sequences, with each vocabulary
    assert_serves(engine)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.wide
@pytest.mark.gpu
def test_with_prompts_in_graphs_and_pages_from_the_second_tier(folder, monkeypatch):  # noqa: F811
    shapes, original = [], Runner.run

    def watched(self, shape, *others):
        shapes.append(shape)
        return original(self, shape, *others)

    monkeypatch.setattr(Runner, "run", watched)
    monkeypatch.setenv(PIN_VARIABLE, PREFILL_GRAPHS)
    engine = assert_right_after_the_second_tier(folder, devices=("cuda:0",), chunk_size=64)
    assert len(engine._drafter._head._chain._links) == 2  # a graph for each vocabulary
    assert any(shape.prompts for shape in shapes) and not any(shape.prefills for shape in shapes)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_lone_reply_on_a_gpu_has_the_bits_that_it_has_without_the_head(tmp_path):
    own = with_head(tmp_path, "qwen3.5", "exl2")[0]
    settings = {"devices": ("cuda:0",), "max_seq_len": 128, "cache_size": 128, "chunk_size": 64, "max_batch_size": 1}
    asked = request(range(5, 62), 12, sampling=Sampling(seed=3), logprobs=3)
    (plain,), (drafted,) = (run(engine_for(own, draft=draft, **settings), asked) for draft in (None, HEAD_ALONE))
    assert drafted.logprobs == plain.logprobs and sum(drafted.end.drafts) > 12


@pytest.mark.slow
@pytest.mark.gpu
def test_with_experts_on_a_gpu(tmp_path):
    settings = {"max_seq_len": 128, "cache_size": 128, "chunk_size": 64, "max_batch_size": 1}
    engine = engine_for(right_head(tmp_path, "qwen3.5-moe"), devices=("cuda:0",), **settings)
    assert engine._drafter._head._chain._links
    assert_all_accepted(engine, request(lawful_prompt(80), 12), share=0.6)


@pytest.mark.slow
@pytest.mark.gpu(cards="3090,3090")
def test_split_over_two_cards(folder):  # noqa: F811
    """The head embeds tokens on the second card, also those that the host has not yet seen."""
    settings = {"max_seq_len": 256, "cache_size": 512, "chunk_size": 64}
    engine = engine_for(folder, devices=("cuda:0", "cuda:1"), **settings)
    assert_serves(engine)
    engine._drafter._resting = 12  # steps without drafts, which overlap
    assert_all_accepted(engine, request(lawful_prompt(75), LAG + 15), share=0.6)


@pytest.mark.slow
def test_on_the_first_of_two_ranks(folder):  # noqa: F811
    with loaded(options_for(folder, (1, 1), draft=HEAD_ALONE)) as base:
        assert_serves(Engine(base.ready(), Tokenizer(folder), base.options))


@pytest.mark.wide
def test_under_an_adapter_and_after_it(folder, tmp_path):  # noqa: F811
    adapter = Adapter(random_adapter(tmp_path, folder), 0.01)
    with loaded(options_for(folder, draft=HEAD_ALONE, adapters=(adapter,))) as base:
        swapper = AdapterSwapper(base, Tokenizer(folder))
        assert_serves(swapper.engine)
        assert swapper.set_adapters(()).restarted
        assert_serves(swapper.engine)
