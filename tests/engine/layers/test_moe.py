"""The mixture-of-experts layer, against transformers' blocks."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.layers.interface import Workload
from kodkod.engine.runner import graphs
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.cpu.experts import CpuExperts
from kodkod.kernels.cpu.matmul.projection import CpuProjection
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.reference.experts import ReferenceExperts
from tests.engine.layers import moes
from tests.engine.layers.moes import CPU, FORMATS, error, inputs, run, spec_of, stored, write
from tests.engine.layers.targets import load_target
from tests.engine.loading.test_footprint import Peak, held_bytes
from tests.engine.parallel.threads import ThreadCollectives
from tests.kernels.device import DEVICE, slow_if_virtual

slow = pytest.mark.slow


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("family", ["mixtral", "qwen3", "qwen3.5"])
def test_the_reference_is_transformers_block(tmp_path, family, name):
    spec, x = spec_of(family, total=4, inner=96), inputs(9)
    checkpoint = write(tmp_path, spec, FORMATS[name])
    got = run(stored(checkpoint, spec).load(load_target(Kernels(CPU, "reference"))), x)
    assert error(got, moes.expected(family, checkpoint, spec, x)) < 1e-5


@pytest.mark.parametrize(
    ("choice", "name", "tolerance"),
    [
        ("auto", "exl2", 3e-2),
        ("auto", "fp32", 1e-5),
        pytest.param("auto", "exl3", 2e-3, marks=slow),
        pytest.param("auto", "gptq", 3e-2, marks=slow),
        slow_if_virtual("tuned", "uneven exl2", 5e-3),
        slow_if_virtual("tuned", "uneven exl3", 5e-3),
        slow_if_virtual("portable", "gptq", 5e-3),
        slow_if_virtual("portable", "fp32", 5e-3),
    ],
)
def test_every_backend_gives_the_same_layer(tmp_path, choice, name, tolerance):
    spec, x = spec_of("qwen3.5", total=4), inputs(3)
    checkpoint, kernels = write(tmp_path, spec, FORMATS[name]), Kernels(CPU if choice == "auto" else DEVICE, choice)
    got = run(stored(checkpoint, spec).load(load_target(kernels)), x.to(kernels.device, kernels.dtype))
    assert "reference" not in kernels.describe()
    assert error(got, moes.expected("qwen3.5", checkpoint, spec, x)) < tolerance


@pytest.mark.parametrize("offload", [None, "auto"])
def test_a_recorded_step_follows_new_routes(tmp_path, offload):
    spec, (first, second) = spec_of("qwen3.5"), inputs(4).chunk(2)
    checkpoint, kernels = write(tmp_path, spec, moes.dense), Kernels(CPU, "reference")
    moe = stored(checkpoint, spec).load(load_target(kernels, offload=offload and Kernels(CPU, offload)))
    given, out = first.clone(), torch.zeros_like(first)
    replay = graphs.CpuRecorder().capture(lambda: out.copy_(run(moe, given)))
    given.copy_(second)
    replay()
    assert error(out, moes.expected("qwen3.5", checkpoint, spec, second)) < 1e-5


@pytest.mark.parametrize(
    ("name", "choice", "split"),
    [("exl2", "reference", (1, 1)), ("exl3", "reference", (1, 4, 2)), ("fp16", "auto", (1, 1, 1))],
)
def test_ranks_split_by_expert_and_add_up_once(tmp_path, name, choice, split):
    spec, x = spec_of("qwen3.5", total=7), inputs(9)
    checkpoint = write(tmp_path, spec, FORMATS[name])
    table, barrier, turn = [None] * len(split), threading.Barrier(len(split), timeout=60), threading.Lock()
    collectives = [ThreadCollectives(rank, table, barrier, turn) for rank in range(len(split))]
    fractions = tuple(size / sum(split) for size in split)
    shares = [stored(checkpoint, spec, Shard(rank, fractions)) for rank in range(len(split))]
    layers = [
        share.load(load_target(Kernels(CPU, choice), own)) for share, own in zip(shares, collectives, strict=True)
    ]

    def in_turn(moe):
        with turn:
            return run(moe, x)

    with ThreadPoolExecutor(len(split)) as pool:
        results = list(pool.map(in_turn, layers))
    assert max(error(got, moes.expected("qwen3.5", checkpoint, spec, x)) for got in results) < 1e-5
    assert all(own.calls == {"add_up": 1} for own in collectives)
    for share, fraction in zip(shares, fractions, strict=True):
        assert abs(len(share.linears) // 3 - 1 - 7 * fraction) < 1


def test_ranks_take_turns_at_a_spare_expert_and_each_needs_one():
    sharder = Sharder(Shard(0, (1 / 3,) * 3))
    layers = [sharder.experts(8) for _ in range(3)]
    assert all([index for held in runs for index in held] == list(range(8)) for runs in layers)
    assert [sum(map(len, held)) for held in zip(*layers, strict=True)] == [8, 8, 8]
    with pytest.raises(KodkodError, match="between 3 devices, since its layers have only 2 experts"):
        sharder.experts(2)


@pytest.mark.parametrize("choice", ["auto", "reference"])
@pytest.mark.gpu
def test_offloaded_experts_take_and_give_fp16(tmp_path, choice):
    spec, x = spec_of("qwen3.5"), inputs(9)
    checkpoint = write(tmp_path, spec, moes.dense)
    moe = stored(checkpoint, spec).load(
        load_target(Kernels(DEVICE, "portable").unfused(), offload=Kernels(CPU, choice))
    )
    got = torch.cat([run(moe, part) for part in x.to(DEVICE, torch.float16).split([2, 5, 2])])
    assert got.dtype == torch.float16 and error(got, moes.expected("qwen3.5", checkpoint, spec, x)) < 3e-3


@pytest.mark.gpu
def test_a_graph_is_cut_at_offloaded_experts(tmp_path, monkeypatch):
    class Watched:
        def __init__(self, *arguments, dtype):
            self.experts = ReferenceExperts(*arguments, dtype)

        def __call__(self, x, scores):
            order.append("host")
            return self.experts(x, scores)

    order, launch = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr("kodkod.kernels.reference.backend.ReferenceExperts", Watched)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: order.append("graph") or launch(graph))
    spec, (first, second) = spec_of("qwen3.5"), inputs(4).chunk(2)
    checkpoint = write(tmp_path, spec, moes.dense)
    moe = stored(checkpoint, spec).load(load_target(Kernels(DEVICE, "reference"), offload=Kernels(CPU, "reference")))
    given = first.to(DEVICE, torch.float16)
    out = torch.zeros_like(given)
    replay = graphs.CudaRecorder(DEVICE).capture(lambda: out.copy_(run(moe, run(moe, given))))
    given.copy_(second)
    order.clear()
    replay()
    assert order == ["graph", "host", "graph", "host", "graph"]
    once = moes.expected("qwen3.5", checkpoint, spec, second)
    assert error(out, moes.expected("qwen3.5", checkpoint, spec, once)) < 5e-3


@pytest.mark.parametrize("fault", [None, 0, 19])
def test_a_backend_that_gets_an_expert_wrong_steps_down(tmp_path, monkeypatch, caplog, fault):
    def make(routing, experts, isa):
        if fault is not None:
            experts = [each._replace(up=each.gate) if index == fault else each for index, each in enumerate(experts)]
        return CpuExperts(routing, experts, isa)

    spec, x = spec_of("mixtral", total=20, hidden=32, inner=32), inputs(40, 32)
    monkeypatch.setattr("kodkod.kernels.cpu.backend.CpuExperts", make)
    checkpoint, kernels = write(tmp_path, spec, moes.dense), Kernels(CPU, "auto")
    kernels.self_check = True
    with caplog.at_level(logging.WARNING):
        moe = stored(checkpoint, spec).load(load_target(kernels))
    assert ("mixture of experts failed its check" in caplog.text) == (fault is not None)
    assert (kernels.describe() == "reference") == (fault is not None)
    assert error(run(moe, x), moes.expected("mixtral", checkpoint, spec, x)) < 1e-5


def only(name, make, otherwise):
    return lambda matrix: (make if matrix.name == name else otherwise)(matrix)


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (only("experts.3.up_proj", moes.dense, moes.exl2), {}, "is EXL2, but experts.3.up_proj is unquantized"),
        (moes.exl3, {"experts.5.down_proj.mul1": None}, "is EXL3 mul1, but experts.5.down_proj is EXL3 3inst"),
        (moes.dense, {"experts.5.up_proj.weight": None}, "has no weights for experts.5.up_proj"),
        (moes.dense, {"gate.weight": torch.zeros(7, 128)}, r"shape \[7, 128\] where \[6, 128\] is expected"),
    ],
)
def test_what_cannot_run_is_refused_from_headers(tmp_path, make, changes, message):
    spec = spec_of("qwen3")
    checkpoint = write(tmp_path, spec, make, changes)
    checkpoint.readable = False
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(KodkodError, match=message):
        stored(checkpoint, spec)


@pytest.mark.parametrize("fp32_scores", [False, pytest.param(True, marks=[pytest.mark.gpu, slow])])
def test_a_quantized_router_is_decoded(tmp_path, fp32_scores):
    spec, x = replace(spec_of("qwen3.5"), fp32_scores=fp32_scores), inputs(5)
    router = {f"gate.{suffix}": x for suffix, x in moes.exl3(spec.router).items()} | {"gate.weight": None}
    checkpoint, kernels = (
        write(tmp_path, spec, moes.dense, router),
        Kernels(DEVICE if fp32_scores else CPU, "reference"),
    )
    layer = stored(checkpoint, spec)
    moe, given = layer.load(load_target(kernels)), x.to(kernels.device, kernels.dtype)
    assert moe.router.start(given).values()[0].dtype == torch.float32
    assert error(run(moe, given), moes.expected("qwen3.5", checkpoint, spec, x)) < 3e-3
    assert held_bytes(moe) == pytest.approx(layer.footprint(Workload(kernels.costs, 5, 1)).weights, abs=64)


@pytest.mark.parametrize("original", [torch.bfloat16, torch.float32])
def test_a_router_that_was_only_widened_stays_on_the_cpus_kernels(tmp_path, original):
    spec, x, weight = spec_of("qwen3"), inputs(5), (torch.randn(6, 128) / 11).to(original).float()
    checkpoint = write(tmp_path, spec, moes.dense, {"gate.weight": weight})
    router = stored(checkpoint, spec).load(load_target(Kernels(CPU, "auto"))).router
    assert isinstance(router, CpuProjection) == (original == torch.bfloat16)
    assert error(router.start(x).values()[0], x @ weight.T) < 1e-6


def test_an_experts_bias_is_not_dropped_in_silence(tmp_path):
    spec = spec_of("mixtral")
    checkpoint = write(tmp_path, spec, moes.gptq, {"experts.2.up_proj.bias": torch.ones(128).half()})
    with pytest.raises(KodkodError, match=r"experts\.2\.up_proj .* has a bias"):
        stored(checkpoint, spec).load(load_target(Kernels(CPU, "reference")))


@pytest.mark.parametrize("name", ["uneven exl2", "uneven exl3", "fp16"])
def test_planned_weights_are_the_files_and_offloading_moves_the_experts(tmp_path, name):
    spec = spec_of("qwen3.5")
    write(tmp_path, spec, FORMATS[name])
    checkpoint = Checkpoint(tmp_path)
    sizes = {name: checkpoint.info(name).nbytes for name in checkpoint if not name.endswith("mul1")}
    experts = sum(size for name, size in sizes.items() if name.startswith("experts."))
    layer, costs = stored(checkpoint, spec), Costs(False, on_cpu_backend=True)
    assert layer.footprint(Workload(Costs(), 64, 4)).weights == sum(sizes.values())
    assert layer.footprint(Workload(Costs(), 64, 4, offloaded=True)).weights == sum(sizes.values()) - experts
    assert experts < layer.expert_footprint(Workload(costs, 64, 4)).weights < 1.1 * experts


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("reference", "exl2"),
        ("auto", "exl2"),
        ("auto", "fp32"),
        slow_if_virtual("tuned", "exl3"),
    ],
)
def test_the_plan_covers_what_a_layer_holds_and_what_a_step_takes(tmp_path, choice, name):
    spec, kernels = spec_of("qwen3.5", hidden=256), Kernels(DEVICE if choice == "tuned" else CPU, choice)
    layer, x = stored(write(tmp_path, spec, FORMATS[name]), spec), inputs(12, 256).to(kernels.device, kernels.dtype)
    planned, moe = layer.footprint(Workload(kernels.costs, len(x), 1)), layer.load(load_target(kernels))
    with Peak() as peak:
        run(moe, x)
    assert held_bytes(moe) == pytest.approx(planned.weights, rel=0.03)
    assert 0 < peak.bytes <= planned.scratch
