"""Loaded models whose weights visit a GPU, and the memory that their plans keep for it."""

from functools import partial

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.plan.report import make_report
from kodkod.engine.core import Engine
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.loader import load_base
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.kernels.checks.experts import random_experts
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.choice.chooser import PIN_VARIABLE, Chooser
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.costs import visiting_bytes
from kodkod.kernels.offload.experts import ExpertVisit
from kodkod.kernels.offload.staging import Staging
from kodkod.kernels.ops.costs import STREAMED_ROWS, Costs
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.recording.dry_run import dry_run
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import LoadOptions, Request
from kodkod.system.units import MB
from kodkod.text.tokenizer import Tokenizer
from tests import families
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import DEVICE, WIDE, marked, slow_if_virtual, wide
from tests.models.test_family_serving import assert_close

CPU = torch.device("cpu")
MAKERS = {
    "exl2": mixed((6, 0.1, 32), (4, 1, 32)),
    "gptq": mixed((4, 1, 32), zero_offset=1),
    "exl3": partial(trellis, "mul1", 4),
}


@pytest.mark.gpu(virtual=True)
@pytest.mark.parametrize(
    ("format", "setting", "layers"),
    [
        wide("exl2", "gpu_layers", 0),
        slow_if_virtual("exl3", "gpu_layers", 0),
        slow_if_virtual("exl2", "cpu_moe_offload_layers", 99),
    ],
)
def test_a_long_prompt_visits_within_the_plan_and_compiles_nothing(
    tmp_path, monkeypatch, caplog, format, setting, layers
):
    from tests.virtual_gpu.cuda import streams

    monkeypatch.setenv(PIN_VARIABLE, "pinned-uploads,visiting-experts")
    families.quantized(tmp_path, "qwen3-moe", format)
    sizes = {"max_seq_len": 256, "max_batch_size": 1, setting: layers}
    options, before = LoadOptions(tmp_path, devices=(str(DEVICE),), **sizes), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    base = load_base(Checkpoint(tmp_path), options)
    engine, visits, visit = Engine(base.ready(), Tokenizer(tmp_path), options), [], ExpertVisit.__call__
    monkeypatch.setattr(ExpertVisit, "__call__", lambda self, x, s: visits.append(len(x)) or visit(self, x, s))
    monkeypatch.delattr(Chooser, "choose")
    variants, prompt = streams.counts["variants"], tuple(5 + 7 * at % 90 for at in range(STREAMED_ROWS + 3))
    [reply] = run(engine, Request(0, prompt, 3, GREEDY, logprobs=0))
    assert visits == [len(prompt)] * base.stored.layers and streams.counts["variants"] == variants
    rows = families.expected_logits(tmp_path / "twin", [*prompt, *reply.tokens])[-4:-1].log_softmax(-1)
    assert_close(
        rows.new_tensor([each.logprob for each in reply.logprobs]), rows[range(3), reply.tokens], "qwen3-moe", 0.2
    )
    assert 32 * MB < torch.cuda.max_memory_allocated() - before <= base.planned.placement.usages[-1].total
    assert not caplog.records


def peak_of(work, monkeypatch):
    """Every allocation is the real one, but no product is computed."""
    for name in ("mm", "bmm"):
        monkeypatch.setattr(torch, name, lambda *_, out: out)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with dry_run():
        work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.slow
@marked(WIDE)
@pytest.mark.parametrize(
    ("format", "total", "active", "hidden", "inner"),
    [("exl3", 128, 8, 2048, 768), ("exl2", 8, 2, 4096, 14336)],
    ids=["qwen3-30b-a3b", "mixtral"],
)
def test_visiting_experts_stay_within_their_estimate(
    monkeypatch, record_property, format, total, active, hidden, inner
):
    """One expert gets every row."""
    routing = Routing(total, active, True, range(total))
    one = cpu_backend().experts(Routing(1, 1, True, range(1)), random_experts(MAKERS[format], 1, hidden, inner, CPU))
    visit, scores = ExpertVisit(routing, lambda _: one.layouts(0), Staging(DEVICE)), torch.randn(2048, total)
    scores[:, 3] += 20
    peak = peak_of(partial(visit, torch.zeros(2048, hidden), scores), monkeypatch)
    room = visiting_bytes(routing, hidden, inner, 2048, 0)
    record_property("bytes", (peak, room))
    assert room / 2 < peak <= room


@pytest.mark.slow
@marked(WIDE)
@pytest.mark.parametrize("way", ["standard", "pinned-uploads"])
@pytest.mark.parametrize("format", MAKERS)
def test_a_visiting_mlp_stays_within_the_room_that_the_gpu_keeps(monkeypatch, record_property, format, way):
    """At the shapes of an 8B model."""
    cpu = Kernels(CPU, "auto", helper=Kernels(DEVICE, "portable", self_check=False))
    monkeypatch.setattr(
        Chooser, "choose", lambda self, operation, *_, **__: way if "offloaded" in operation else "standard"
    )  # without the check
    gate_up, down = cpu.projection([MAKERS[format](4096, 14336)] * 2), cpu.projection([MAKERS[format](14336, 4096)])
    peak = peak_of(lambda: cpu.swiglu(gate_up.start(torch.zeros(2048, 4096)), down), monkeypatch)
    peak -= 0 if way == "standard" else 32 * MB
    checkpoint = synthetic_checkpoint("llama-3.1-8b", "exl3", 4.0, layers=1)
    room = StoredModel(checkpoint, read_architecture(checkpoint.config, "")).streaming_scratch(Costs(), 2048)
    record_property("bytes", (peak, room))
    assert room / 3 < peak <= room


@pytest.mark.parametrize("setting", [{"gpu_layers": 1}, {"cpu_moe_offload_layers": 1}], ids=str)
def test_a_plan_counts_the_staging_and_says_so(tmp_path, setting):
    families.quantized(tmp_path, "qwen3-moe", "exl2")
    plain, plan = (make_report(Checkpoint(tmp_path), LoadOptions(tmp_path, **each), [24]) for each in ({}, setting))
    assert not any("staging" in note for note in plain.notes)
    assert any("32.0 MB of staging" in note and "on cuda:0" in note for note in plan.notes)
    assert plan.devices[-1].scratch_bytes - plain.devices[-1].scratch_bytes >= 31 * MB
    in_ram = [row.scratch_bytes / MB for row in plan.devices[:-1]]
    in_ram += [float(note.split("take ")[1].split()[0]) for note in plan.notes if "stay on the CPU" in note]
    assert len(in_ram) == 1 and in_ram[0] > 32
