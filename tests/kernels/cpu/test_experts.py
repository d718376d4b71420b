"""The CPU's experts."""

import pytest
import torch

from kodkod.engine.layers.moe import ExpertReader, find_experts
from kodkod.engine.runner.graphs import Tape
from kodkod.kernels.cpu import experts
from kodkod.kernels.cpu.experts import CpuExperts, SharedAdder
from kodkod.kernels.cpu.jit.recording import Recording, temporary
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops import expert_costs
from kodkod.kernels.ops.experts import Expert, Routing
from kodkod.kernels.reference.experts import ReferenceExperts
from tests.engine.layers import moes
from tests.engine.layers.moes import CPU, FORMATS, error, inputs, run, spec_of, stored, write
from tests.engine.layers.targets import load_target
from tests.kernels.cpu.isas import BEST, every_isa

TOLERANCES = {"fp32": 1e-5, "uneven exl2": 3e-2, "uneven exl3": 2e-3, "gptq": 3e-2}
QUICK = ("fp32", "uneven exl2")


@every_isa
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in TOLERANCES])
def test_a_row_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(tmp_path, monkeypatch, isa, name):
    spec, x = spec_of("qwen3", total=5, active=3, hidden=160, inner=96), inputs(150, 160)
    checkpoint = write(tmp_path, spec, FORMATS[name])
    reader = ExpertReader(find_experts(checkpoint, spec.experts), Kernels(CPU, "auto"))
    layer = CpuExperts(Routing(5, 3, False, range(5)), reader, isa)
    scores = x @ checkpoint.read("gate.weight").float().T
    alone = torch.cat([layer(x[row : row + 1], scores[row : row + 1]) for row in range(len(x))])
    assert error(alone, moes.expected("qwen3", checkpoint, spec, x)) < TOLERANCES[name]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for rows in (0, 2, 7, 150):
        assert torch.equal(layer(x[:rows], scores[:rows]), alone[:rows])
    monkeypatch.setattr(expert_costs, "_CPU_PICKS", 200)
    assert torch.equal(layer(x, scores), alone)


def random_experts(count, hidden=40, inner=3):
    torch.manual_seed(0)
    return [Expert(*torch.randn(2, inner, hidden), torch.randn(hidden, inner)) for _ in range(count)]


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(("active", "held"), [(1, range(9)), (4, range(2, 6)), (9, range(8, 9))])
def test_ties_go_to_the_first_and_absent_experts_add_nothing(active, held, normalised):
    routing, weights, x = Routing(9, active, normalised, held), random_experts(len(held)), inputs(99, 40)
    scores = torch.randint(-2, 2, (99, 9)) * torch.tensor([1.0, -1.0] * 4 + [1.0])  # zeros of both signs too
    scores[0, :5], scores[1, 3] = -torch.inf, 1e4
    expected = ReferenceExperts(routing, weights, torch.float32)(x, scores)
    torch.testing.assert_close(CpuExperts(routing, weights, BEST)(x, scores), expected, atol=1e-4, rtol=1e-4)


def test_a_broken_score_shows_in_its_own_row_alone():
    layer, x = CpuExperts(Routing(9, 4, True, range(9)), random_experts(9), BEST), inputs(5, 40)
    scores = inputs(5, 9)
    sound = layer(x, scores)
    scores[1], scores[2, 4], scores[3, 8] = torch.nan, -torch.nan, torch.inf
    got = layer(x, scores)
    assert got[1:4].isnan().all() and torch.equal(got[::4], sound[::4])


def test_a_shared_expert_is_added_under_its_gate_or_whole():
    routed, shared, gate = inputs(5, 37), inputs(5, 50)[:, 3:40], torch.tensor([[-200.0, -1, 0, 3, 200]]).T
    torch.testing.assert_close(SharedAdder(BEST)(routed, shared, gate), routed + gate.sigmoid() * shared)
    torch.testing.assert_close(SharedAdder(BEST)(routed, shared, None), routed + shared)


def test_a_step_is_one_program_of_as_many_stages_for_any_number_of_experts(tmp_path):
    counts = set()
    for total in (3, 24):
        (folder := tmp_path / str(total)).mkdir()
        spec, (first, second) = spec_of("qwen3.5", total, hidden=64, inner=32), inputs(6, 64).chunk(2)
        moe = stored(write(folder, spec, moes.exl2), spec).load(load_target(Kernels(CPU, "auto")))
        recording, given = Recording(), first.clone()
        with recording.active(), Tape(lambda: pytest.fail("torch has work between the stages")):
            out = run(moe, run(moe, given))
        (program,) = recording.cut()
        given.copy_(second)
        program()
        assert torch.equal(out, run(moe, run(moe, second)))
        counts.add(len(program.stages))
    assert len(counts) == 1


@pytest.mark.parametrize("rows", [1, 3000])
def test_the_plan_covers_the_working_memory(monkeypatch, rows):
    def counted(*shape):
        taken.append(temporary(*shape))
        return taken[-1]

    routing, taken = Routing(6, 2, True, range(6)), []
    monkeypatch.setattr(experts, "temporary", counted)
    CpuExperts(routing, random_experts(6, 128, 128), BEST)(inputs(rows), inputs(rows, 6))
    used = sum(x.nbytes for x in taken)
    assert used <= expert_costs.cpu_scratch_bytes(routing, 128, 128, rows) < 1.3 * used
