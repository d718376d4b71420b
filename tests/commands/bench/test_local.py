"""Timing an engine, on a clock that only its forward passes move."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kodkod.commands.bench import baseline, local, products
from kodkod.commands.bench.cells import measure_cells
from kodkod.commands.bench.device import describe_machine, repeated_seconds
from kodkod.commands.bench.plan import BenchPlan, PlanOverrides
from kodkod.commands.bench.report import Baseline, Decode
from kodkod.commands.bench.source import named_source, synthetic_source
from kodkod.commands.bench.stepping import SteppedEngine
from kodkod.commands.bench.traffic import Traffic
from kodkod.engine.core import Engine
from kodkod.engine.devices import budgets
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.runner.runner import Runner
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.dispatch import Kernels
from kodkod.models.specs import MatrixSpec
from kodkod.protocol.types import CacheMode, LoadOptions, Pools
from tests import families

CPU = torch.device("cpu")
PLAN = BenchPlan(batches=(1, 3), contexts=(8, 130), prefill=40, warm_steps=1, steps=2, samples=2)


def tiny(format="exl3", **options):
    return synthetic_source("tiny", format, 4.0, LoadOptions(Path(), devices=("cpu",), **options))


def stepped(monkeypatch, *, plan=PLAN, overlap=False, cache_size=1024):
    """A forward pass takes 10 ms, and 1 ms for each token. Also returns the spans of every pass."""
    passes, forward = [], Runner.forward

    def counted(runner, plan):
        passes.append([(span.start, span.end) for span in plan.spans])
        return forward(runner, plan)

    def clock():
        return sum(0.01 + 0.001 * sum(end - start for start, end in spans) for spans in passes)

    monkeypatch.setattr(Runner, "forward", counted)
    source = tiny(max_seq_len=256, cache_size=cache_size, chunk_size=100)
    engine = Engine(
        load_checkpoint(source.checkpoint, source.options), source.tokenizer, source.options, overlap=overlap
    )
    return SteppedEngine(engine, plan, clock), passes


@pytest.mark.parametrize("overlap", [False, True])
def test_rates_count_only_the_steps_in_which_the_whole_batch_decodes(monkeypatch, overlap):
    subject, passes = stepped(monkeypatch, overlap=overlap)
    prefill, decode = measure_cells(subject, PLAN)
    assert [cell.first_token_seconds for cell in prefill] == pytest.approx([0.018, 0.05, 0.15])
    assert [cell.tokens_per_second for cell in prefill] == pytest.approx([8 / 0.018, 40 / 0.05, 130 / 0.15])
    assert [(cell.context, cell.batch) for cell in decode] == [(8, 1), (8, 3), (130, 1), (130, 3)]
    assert [cell.tokens_per_second for cell in decode] == pytest.approx([1 / 0.011, 3 / 0.013] * 2)
    # The sequences are equally long, and each has read a long prompt of its own, once.
    assert len(passes[-1]) == 3 and len(set(passes[-1])) == 1
    assert sum(start <= 100 < end for spans in passes for start, end in spans) == 3 + 3


def test_on_a_cpu_the_last_of_a_large_batch_joins_before_the_first_ends():
    plan, source = BenchPlan(batches=(72,), contexts=(64,), warm_steps=1, steps=2, samples=1), tiny("fp16")
    _, engine = local._load(source, replace(source.options, cache_size=72 * 128, max_batch_size=72, chunk_size=320))
    assert SteppedEngine(engine, plan, itertools.count().__next__).decode_rate(64, 72)


def test_cells_that_are_too_large_or_too_slow_are_skipped(monkeypatch):
    subject, _ = stepped(monkeypatch, cache_size=512)
    _, decode = measure_cells(subject, PLAN)
    assert [cell.skipped is None for cell in decode] == [True, True, True, False]
    assert "A cache of 768 tokens does not fit" in decode[3].skipped
    prefill, decode = measure_cells(subject, replace(PLAN, time_limit=0.1))  # 130 tokens at 800 a second
    assert [cell.skipped is None for cell in decode] == [True, True, False, False]
    assert "Raise --time-limit from 0.1" in prefill[2].skipped == decode[2].skipped


def test_slow_steps_are_timed_in_shorter_runs(monkeypatch):
    subject, passes = stepped(monkeypatch, plan=replace(PLAN, steps=30, time_limit=0.5))
    assert subject.decode_rate(8, 1) == pytest.approx(1 / 0.011)
    assert len(passes) == 1 + 1 + 2 * 4  # the prompt, the warm-up, and the steps that fit in 50 ms


def test_running_out_of_memory_costs_only_that_cell(monkeypatch):
    subject, _ = stepped(monkeypatch)
    forward = Runner.forward

    def short_of_memory(runner, plan):
        if plan.spans[0].end > 50:
            raise torch.OutOfMemoryError
        return forward(runner, plan)

    monkeypatch.setattr(Runner, "forward", short_of_memory)
    _, decode = measure_cells(subject, PLAN)
    assert decode[1].tokens_per_second == pytest.approx(3 / 0.013) and "ran out of memory" in decode[2].skipped


def test_the_cache_shrinks_to_the_largest_cell_that_fits(monkeypatch):
    overrides = PlanOverrides(batches=(1, 2, 256), contexts=(4, 900), quick=True)
    monkeypatch.setattr(budgets, "available_ram", lambda: 200 * 2**20)
    monkeypatch.setattr(local, "measure_cells", lambda *_: ([], []))
    monkeypatch.setattr(local, "measure_products", lambda *_: [])
    monkeypatch.setattr(local, "measure_baseline", lambda *_: None)
    monkeypatch.setattr(local, "release_memory", lambda: None)  # collecting a test process's garbage takes seconds
    options = LoadOptions(Path(), devices=("cpu",), autosplit_reserve=(110,))
    report = local.measure_local(synthetic_source("tiny", "exl3", 4, options), overrides)
    assert report.memory.cache_bytes == 256 * 128 * (2 * 2 * 64 * 2)  # not 256 sequences of 1024 tokens
    monkeypatch.setattr(budgets, "available_ram", lambda: 2**20)
    with pytest.raises(KodkodError, match=r"Not enough memory: the model needs .* smaller model, --batch"):
        local.measure_local(tiny(), overrides)


@pytest.mark.parametrize(("mode", "bits"), [("FP16", 16), ("Q4", 4.5)])
def test_a_step_reads_the_weights_without_the_embedding_and_each_sequences_cache(mode, bits):
    traffic = Traffic.of(tiny("fp16", cache_mode=CacheMode.parse(mode)), Kernels(CPU, "reference"))
    weights = 4 * (2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 256) + 128 * 256 + 5 * 128)
    per_token = 2 * 2 * 64 * bits / 8
    cell = local.with_traffic(Decode(97, 8, tokens_per_second=80), PLAN, traffic, bandwidth=1e8)
    assert cell.bytes_per_step == weights + 8 * 100 * per_token
    assert cell.bandwidth_share == pytest.approx(10 * cell.bytes_per_step / 1e8)
    assert Traffic(0, 5, ((640, 16), (640, None))).step(100, 2) == 5 + 2 * 10 * (16 + 100)


def test_a_step_reads_only_the_chosen_experts_and_rewrites_each_state(tmp_path):
    folder = families.build(tmp_path, "qwen3.5-moe")
    traffic = Traffic.of(named_source(str(folder), LoadOptions(folder, devices=("cpu",))), Kernels(CPU, "reference"))
    unchosen, state = 2 * (6 - 2) * 3 * 128 * 64 * 4, 4 * 4 * (32 * 32 + 3 * 96)
    assert traffic.step(0, 1) == pytest.approx(traffic.weights - unchosen + 2 * state, abs=1)
    assert traffic.cache(0, Pools(states=8)) == 8 * state


@pytest.mark.wide
def test_past_the_indexers_budget_a_step_reads_only_one_more_key_for_each_block(tmp_path):
    folder = families.build(tmp_path, "qwen4")
    traffic = Traffic.of(named_source(str(folder), LoadOptions(folder, devices=("cpu",))), Kernels(CPU, "reference"))
    token, key = 2 * 2 * 64 * 2, 32 * 4
    read = [traffic.step(length, 1) - traffic.step(0, 1) for length in (27, 1002)]
    assert read == [27 * token, (24 + 2) * token + 250 * key]
    assert traffic.cache(64) - traffic.cache(0) == 64 * token + (64 + 16) * key


@pytest.mark.wide
def test_a_shared_cache_is_held_once_and_read_by_each_of_its_layers(tmp_path):
    folder = families.build(tmp_path, "gemma4-e")
    traffic = Traffic.of(named_source(str(folder), LoadOptions(folder, devices=("cpu",))), Kernels(CPU, "reference"))
    near, far = 2 * 2 * 32 * 2, 2 * 2 * 64 * 2
    assert traffic.step(100, 1) - traffic.step(0, 1) == 3 * families.WINDOW * near + 2 * 100 * far
    assert traffic.cache(64) == 64 * (2 * near + far)


def test_default_contexts_stay_within_the_model_but_chosen_ones_do_not():
    assert PlanOverrides().plan(on_cpu=False).within(131072).contexts == (128, 16384)
    assert PlanOverrides().plan(on_cpu=False).within(4096).contexts == (128, 3968)
    assert PlanOverrides(contexts=(16384,)).plan(on_cpu=False).within(4096).contexts == (16384,)


def test_repeated_work_is_timed_without_its_warm_up():
    costs = []
    seconds = repeated_seconds(lambda: costs.append(0.002 if costs else 5), lambda: sum(costs), quick=False)
    assert seconds == pytest.approx(0.002)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
@pytest.mark.parametrize("contender", [products.fp16, products.int4])
@pytest.mark.parametrize("depth", [576, 1024])
def test_a_baseline_is_a_product_of_the_matrixs_shape(device, contender, depth):
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("torch's int4 product needs compute capability 8.0")
    made = contender(MatrixSpec("m", depth, 192), device)
    linear, x = made.make(), torch.randn(3, depth, device=device).to(made.dtype)
    y = linear(x)
    assert y.shape == (3, 192) and y.abs().sum() > 0
    torch.testing.assert_close(linear(2 * x), 2 * y)


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (2, Baseline(40, 2, 90, 100, 0.9)),
        (1, Baseline(40, 1, 50, 100, 0.5)),
        (0, Baseline(40, 1, skipped="Not enough memory.")),
    ],
)
def test_fp16_is_timed_on_the_layers_that_fit_and_without_candidates(monkeypatch, room, expected):
    def rate(source, plan):
        assert Contests.current().mode == ("load" if source.stored.quantized else "standard")
        if len(source.architecture.blocks) > room:
            raise KodkodError("Not enough memory. Lower cache_size.")
        return 50 if source.stored.quantized else 100

    monkeypatch.setattr(baseline, "_prefill_rate", rate)
    monkeypatch.setattr(baseline, "_FEW_LAYERS", 1)
    with Contests().held():
        assert baseline.measure_baseline(tiny(), PLAN, 90) == expected


def test_a_missing_baseline_is_reported_beside_the_others(monkeypatch):
    def missing(matrix, device):
        raise NotImplementedError("Not in this build.\nDetails")

    monkeypatch.setattr(products, "int4", missing)
    plan, machine = PlanOverrides(quick=True).plan(on_cpu=True), describe_machine([CPU], 1e9, 1e12)
    monkeypatch.setattr(products, "graph_seconds", lambda *_, quick: 1e-4)
    cells = products.measure_products(tiny(), Kernels(CPU, "reference"), plan, machine)
    (head,) = (cell for cell in cells if (cell.matrix, cell.rows, cell.kernel) == ("lm_head", 2, "fp16"))
    assert (head.bandwidth_share, head.tensor_share) == pytest.approx((0.65536, 0.00131072))
    assert {(cell.kernel, cell.skipped) for cell in cells} == {
        ("kodkod", None),
        ("fp16", None),
        ("int4", "Not in this build."),
    }
    assert [cell.rows for cell in cells if cell.kernel == "kodkod"] == [1, 2, 72] * 4 + [1, 2]
