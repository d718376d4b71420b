"""`gpu_layers`."""

from dataclasses import replace

import pytest
import torch

import kodkod
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.devices import budgets
from kodkod.engine.devices.placement import Context
from kodkod.engine.loading.loader import load_base
from kodkod.engine.planning.advice import advise, require_fit
from kodkod.engine.planning.choice import choose
from kodkod.engine.planning.offload import find_ram
from kodkod.engine.planning.planner import Device, Planner
from kodkod.errors import KodkodError
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.cpu.attention.cache import CpuAttention
from kodkod.kernels.cpu.matmul import streamed
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.gpu.attention import TritonAttention
from kodkod.kernels.ops.costs import STREAMED_ROWS, Costs
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.protocol.types import Adapter, CacheMode, LoadOptions, Request
from kodkod.settings.schema import KEYS
from kodkod.system.units import GB
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.plan.test_planner import planner
from tests.engine.lora import adapters
from tests.engine.scripted import GREEDY, run
from tests.engine.test_generation import random_prompt, start
from tests.kernels.cpu.isas import BEST
from tests.kernels.device import DEVICE, WIDE, marked, slow_if_virtual, wide
from tests.vectors import relative_error

CPU = torch.device("cpu")


@pytest.fixture
def sent(monkeypatch):
    """The rows of each product that the GPU was lent."""
    rows, original = [], streamed.Streamed.start_there
    monkeypatch.setattr(streamed.Streamed, "start_there", lambda self, x: rows.append(len(x)) or original(self, x))
    return rows


def offloaded(folder, layers, **settings):
    options = LoadOptions(folder, devices=(str(DEVICE),), kernels="tuned", gpu_layers=layers, **settings)
    base = load_base(Checkpoint(folder), options)
    return base, Engine(base.ready(), Tokenizer(folder), options, overlap=True)


def assert_close_to_the_reference(engine, folder, prompt, tolerance=0.2, **settings):
    [reply] = run(engine, Request(0, prompt, 3, GREEDY, logprobs=0))
    scoring = Request(0, (*prompt, *reply.tokens), 0, logprobs=0, score_prompt=True)
    [expected] = run(start(folder, kernels="reference", **settings), scoring)
    wanted = [entry.logprob for entry in expected.scored[-3:]]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("mode", [CacheMode(), pytest.param(CacheMode(8, 8), marks=pytest.mark.slow)], ids=str)
@marked(WIDE)
def test_triton_blocks_run_beside_cpu_blocks(tmp_path, sent, mode):
    folder = tiny.exl2(tmp_path, num_hidden_layers=3)
    base, engine = offloaded(folder, 1, cache_mode=mode)
    caches = [[type(block.attention.cache) for block in segment.blocks] for segment in base.model.segments]
    assert caches == [[CpuAttention] * 2, [TritonAttention]]
    assert "2 layers on cpu" in engine.info.summary and BEST.name in engine.info.summary
    sent.clear()
    assert_close_to_the_reference(engine, folder, random_prompt(5), cache_mode=mode)
    assert not sent


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
@marked(WIDE)
def test_a_long_prefill_is_multiplied_on_the_gpu(tmp_path, sent, adapted):
    folder = tiny.exl2(tmp_path / "model")
    settings = {"adapters": (Adapter(adapters.random_adapter(tmp_path / "lora", folder)),)} if adapted else {}
    _, engine = offloaded(folder, 0, **settings)
    sent.clear()
    assert_close_to_the_reference(engine, folder, random_prompt(STREAMED_ROWS), **settings)
    assert sent == [STREAMED_ROWS] * 4


@pytest.mark.parametrize("build", [wide(tiny.exl2), slow_if_virtual(tiny.exl3), slow_if_virtual(adapters.gptq)])
def test_a_cards_graphs_follow_the_cpus_replays(tmp_path, caplog, sent, build):
    folder = build(tmp_path, num_hidden_layers=4)
    engine = start(folder, devices=("cuda:0",), gpu_layers=2)
    assert_close_to_the_reference(engine, folder, random_prompt(300))
    assert sent and not caplog.records


@pytest.mark.parametrize("format", ["gptq", "exl3", "bf16"])
@marked(WIDE)
def test_every_format_is_streamed(format, sent):
    torch.manual_seed(0)
    kernels, x = Kernels(CPU, "auto", helper=Kernels(DEVICE, "tuned", self_check=False)), torch.randn(STREAMED_ROWS, 96)
    if format == "bf16":
        weight, bias = torch.randn(40, 96).bfloat16(), torch.randn(40)
        projection = kernels.dense([weight], [bias])
    else:
        matrix = trellis("mcg", 3, 96, 40) if format == "exl3" else mixed((4, 1, 32), zero_offset=1)(96, 40)
        projection, weight, bias = kernels.projection([matrix]), dequantize(matrix), matrix.bias
    (got,) = projection.start(x).values()
    assert (sent, got.dtype, got.device) == ([len(x)], torch.float32, CPU)
    assert relative_error(got, x @ weight.float().T + (0 if bias is None else bias)) < 2e-3


def with_ram(*cards, ram=64, **settings):
    plain, cpu = planner(*cards, **settings), Device("cpu", int(ram * GB), Costs(on_gpu=False, on_cpu_backend=True))
    return Planner(plain.checkpoint, plain.options, plain.devices, cpu)


def layers_of(placement):
    return [sum(0 < part < 9 for part in span) for span in placement.spans]


@pytest.mark.parametrize(
    ("wanted", "expected"), [(0, [8, 0]), (3, [5, 3]), (8, [0, 8]), (99, [0, 8]), ("auto", [0, 8])]
)
def test_the_gpu_gets_the_last_layers_and_the_head(wanted, expected):
    placement = require_fit(with_ram(24, gpu_layers=wanted))
    assert layers_of(placement) == expected and placement.spans[1].stop == 10
    assert [used.cache // (placement.context.pages << 18) for used in placement.usages] == expected


@pytest.mark.parametrize("cards", [(1.4,), (1.0, 1.0)], ids=str)
def test_auto_takes_the_most_layers_that_fit_and_a_refusal_offers_them(cards):
    placement = require_fit(with_ram(*cards, max_seq_len=8192, gpu_layers="auto"))
    layers = sum(layers_of(placement)[1:])
    assert 0 < layers < 8 and placement.context == Context(8192, 8192)
    for too_many in (None, layers + 1):
        with pytest.raises(KodkodError, match=f"Set gpu_layers to {layers} .or auto.*{8 - layers} of the 8 layers"):
            require_fit(with_ram(*cards, max_seq_len=8192, gpu_layers=too_many))


def test_auto_gives_up_layers_for_a_useful_context_and_no_more(caplog):
    small, large = (require_fit(with_ram(size, gpu_layers="auto")) for size in (1.4, 2.5))
    assert layers_of(small) == layers_of(require_fit(with_ram(1.4, max_seq_len=4096, gpu_layers="auto")))
    assert layers_of(large) == [0, 8] and 4096 <= small.context.max_seq_len < large.context.max_seq_len < 32768


def test_system_memory_is_a_limit_too():
    context = Context(8192, 8192)
    assert not any("gpu_layers" in change.settings for change in advise(with_ram(1.4, ram=0.1), context))
    short = with_ram(1.4, ram=0.1, max_seq_len=8192, gpu_layers="auto")
    last = advise(short, context)[-1]
    assert not short.fits(context) and "system memory" in last.text
    assert with_ram(1.4, ram=0.1 + last.settings["extra_gb"], gpu_layers="auto").fits(context)


def test_a_named_card_that_is_too_small_does_not_hold_the_others_back():
    placement = require_fit(with_ram(1.4, 0.05, devices=("cuda:0", "cuda:1"), max_seq_len=8192, gpu_layers="auto"))
    assert layers_of(placement) == [*layers_of(require_fit(with_ram(1.4, max_seq_len=8192, gpu_layers="auto"))), 0]


def test_a_miss_shows_the_split_that_auto_would_use_and_too_few_layers_are_named():
    missed = choose(with_ram(1.4, ram=0.01, gpu_layers="auto")).placement
    assert layers_of(missed) == layers_of(require_fit(with_ram(1.4, max_seq_len=256, gpu_layers="auto")))
    with pytest.raises(KodkodError, match="Set gpu_layers to auto, since all the layers fit"):
        require_fit(with_ram(24, ram=0.01, gpu_layers=2))


@marked(WIDE)
def test_an_adapter_cannot_take_the_room_for_streaming(tmp_path):
    folder = tiny.exl2(tmp_path / "model", num_hidden_layers=2, intermediate_size=2048)
    base, _ = offloaded(folder, 1, max_seq_len=128, max_batch_size=1)
    cpu, gpu = base.spans
    adapter = Adapter(adapters.random_adapter(tmp_path / "lora", folder))
    assert base.adapted([adapter])
    with pytest.raises(KodkodError, match="Not enough memory for lora"):
        replace(base, spans=(cpu, replace(gpu, device=replace(gpu.device, budget=gpu.lent)))).adapted([adapter])


def test_a_download_counts_system_memory_only_when_it_may_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "gpu_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: (12, 0))
    monkeypatch.setattr(budgets, "free_bytes", lambda name: (32 if name == "cpu" else 8) * GB)
    options = LoadOptions(tmp_path)
    with pytest.raises(KodkodError, match="set gpu_layers to auto"):
        budgets.check_room(options, 20 * GB)
    with pytest.raises(KodkodError, match="set tensor_parallel to false and gpu_layers"):
        budgets.check_room(replace(options, tensor_parallel=True), 20 * GB)
    budgets.check_room(replace(options, gpu_layers="auto"), 20 * GB)
    budgets.check_room(replace(options, cpu_moe_offload_layers=9), 20 * GB)
    with pytest.raises(KodkodError, match=r"32\.00 GB on cpu"):
        budgets.check_room(replace(options, gpu_layers="auto"), 50 * GB)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu_layers": -2}, "0 or more"),
        ({"gpu_layers": "all"}, "gpu_layers"),
        ({"gpu_layers": 1, "tensor_parallel": True, "devices": "cpu,cpu"}, "cannot be combined"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(KodkodError, match=message):
        kodkod.load(tiny.exl2(tmp_path), **settings)


def test_without_a_gpu_it_is_ignored_with_a_warning(tmp_path, caplog):
    assert start(tiny.exl2(tmp_path), gpu_layers=0).info.summary.count(" on cpu") == 1
    assert "gpu_layers is ignored" in caplog.text


def test_the_cpu_cannot_be_named_beside_a_gpu(tmp_path):
    named = [Device("cuda:0", GB, Costs()), Device("cpu", GB, Costs(on_gpu=False, on_cpu_backend=True))]
    with pytest.raises(KodkodError, match="Remove cpu from devices"):
        find_ram(LoadOptions(tmp_path, gpu_layers=1), named)


def test_the_setting_reads_as_people_write_it():
    assert [KEYS["gpu_layers"].parse(given) for given in ("Auto", 0, "20", -1)] == ["auto", 0, 20, None]
    with pytest.raises(KodkodError, match="number of layers"):
        KEYS["gpu_layers"].parse("half")
