"""Whole models on the CPU kernels."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.layers.block import Block
from kodkod.engine.loading.calibration_text import sample_tokens
from kodkod.engine.runner.graphs import Tape
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.kernels.cpu.jit.program import Program
from kodkod.protocol.types import Adapter, CacheMode, Request
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine import forward
from tests.engine.loading.test_footprint import held_bytes
from tests.engine.lora import adapters
from tests.engine.parallel.test_ranks import loaded, options_for
from tests.engine.scripted import GREEDY, run
from tests.engine.test_generation import random_prompt, start
from tests.kernels.cpu.isas import BEST
from tests.vectors import VECTORS

CHECKPOINTS = sorted(path.parent for path in VECTORS.glob("*/*/expected.json"))


@pytest.mark.parametrize(("kernels", "tolerance"), [("auto", 0.2), ("reference", 0.05)])
@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.parent.name)
def test_the_converters_checkpoints_keep_their_text(folder, kernels, tolerance):
    expected, engine = json.loads((folder / "expected.json").read_text()), start(folder, kernels=kernels)
    assert (BEST.name if kernels == "auto" else kernels) in engine.info.summary
    request = Request(0, tuple(expected["prompt_ids"]), len(expected["greedy_ids"]), GREEDY, logprobs=0)
    [reply] = run(engine, request)
    assert reply.tokens == expected["greedy_ids"]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected["logprobs"], abs=tolerance)
    vectors = load_file(folder / "expected.safetensors")
    ids, wanted = vectors["input_ids"][0], vectors["logits"][0].log_softmax(-1)
    got = forward.logits(forward.load(folder, kernels=kernels), ids.tolist()).log_softmax(-1)
    assert (got - wanted)[:-1].gather(1, ids[1:, None]).abs().max() < tolerance


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.parent.name)
def test_weights_stay_about_as_large_as_their_files(folder):
    (segment,) = forward.load(folder, kernels="auto", max_seq_len=64).segments
    assert weight_share(folder, segment) < 1.15


def weight_share(folder, segment):
    checkpoint, caches = Checkpoint(folder), [block.attention.cache for block in segment.blocks]
    files = sum(checkpoint.info(name).nbytes for name in checkpoint if name.startswith(("model.", "lm_head.")))
    return (held_bytes(segment) - held_bytes(caches)) / files


def requests():
    return [Request(key, random_prompt(1 + 40 * key, key), 4 + 3 * key, GREEDY, logprobs=0) for key in range(5)]


@pytest.mark.parametrize("case", ["exl2", "exl3", "gptq", "lora", "split"])
def test_replayed_batches_give_the_very_logprobs_of_eager_steps_alone(tmp_path, monkeypatch, case):
    build = {"exl3": tiny.exl3, "gptq": adapters.gptq}.get(case, tiny.exl2)
    folder = build(tmp_path / "model", num_hidden_layers=2, tie_word_embeddings=case == "gptq")
    options = {"cache_mode": CacheMode(4, 4), "cache_size": 1024}
    if case == "lora":
        options["adapters"] = (Adapter(adapters.random_adapter(tmp_path / "lora", folder)),)
    eager = start(folder, graphs=False, **options)
    expected = [run(eager, request)[0].logprobs for request in requests()]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    engine = start(folder, chunk_size=50, devices=("cpu",) * (1 + (case == "split")), **options)
    assert [reply.logprobs for reply in run(engine, *requests())] == expected


def test_a_replayed_step_is_one_program_for_all_layers_and_runs_no_model_code(tmp_path, monkeypatch):
    engine = start(tiny.exl2(tmp_path, num_hidden_layers=3))
    engine.submit(Request(0, (5, 6, 7), 9, GREEDY))
    engine.step(), engine.step()
    programs, original = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda self: programs.append(len(self.stages)) or original(self))
    monkeypatch.setattr(Block, "__call__", None)
    assert engine.step()[0].tokens
    assert len(programs) == 2 and programs[0] <= 3 * 14  # the blocks, and the head


def test_a_step_that_would_keep_too_much_alive_stays_eager(tmp_path, monkeypatch):
    folder = tiny.exl2(tmp_path)
    expected = [reply.logprobs for reply in run(start(folder), *requests())]
    monkeypatch.setattr("kodkod.engine.runner.cpu_graphs._KEPT_BYTES", 100)
    monkeypatch.setattr(Tape, "replay", None)
    assert [reply.logprobs for reply in run(start(folder), *requests())] == expected


@pytest.mark.slow
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_rounded_activations_cost_a_real_model_little(tmp_path, size, record_property):
    folder = tmp_path / "model"
    convert_fast(fetch_model(Repository(f"HuggingFaceTB/SmolLM2-{size}-Instruct")), folder, 4.2)
    models = [forward.load(folder, kernels=kernels, max_seq_len=1024) for kernels in ("reference", "auto")]
    tokens = sample_tokens(folder, models[0].info.vocab_size)
    expected, got = (forward.logits(model, tokens, chunk=256).log_softmax(-1) for model in models)
    divergence, share = (
        float((expected.exp() * (expected - got)).sum(-1).mean()),
        weight_share(folder, *models[1].segments),
    )
    record_property("figures", (divergence, share))
    assert divergence < 0.003 and share < 1.15


@pytest.mark.slow
@pytest.mark.parametrize("split", [(1, 1), (1, 4, 2)], ids=str)
@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.parent.name)
def test_ranks_replay_their_steps_and_keep_the_text(folder, split):
    expected, options = json.loads((folder / "expected.json").read_text()), options_for(folder, split, kernels="auto")
    with loaded(options) as base:
        engine = Engine(base.model, Tokenizer(folder), options)
        [reply] = run(engine, Request(0, tuple(expected["prompt_ids"]), 16, GREEDY, logprobs=0))
    assert reply.tokens == expected["greedy_ids"] and BEST.name in engine.info.summary
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected["logprobs"], abs=0.2)
