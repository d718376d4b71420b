"""What is special in converting a mixture of experts."""

import re
from dataclasses import replace

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.models.families.qwen import qwen3_moe
from kodkod.models.registry import FAMILIES
from kodkod.models.specs import MatrixSpec
from kodkod.quantize.calibration import tokens_wanted
from kodkod.quantize.exl3.rates import choose_rates
from kodkod.quantize.forward import block
from kodkod.quantize.forward.block import PlainBlock, Stream
from kodkod.quantize.moments import block_moments
from kodkod.quantize.source import SourceModel
from tests import families, tiny
from tests.commands.convert.decoders import decode, read_tensors
from tests.commands.convert.runs import CPU, SCHEMES, TEXT, TOKENS, convert, divergence, original
from tests.engine.forward import load, logits
from tests.vectors import relative_error

LAYER = "model.layers.0.mlp."


def with_an_idle_expert(folder):
    """Experts 0 to 2 tie for every token, so expert 2 is never among the two that are chosen."""
    families.build(folder, "qwen3-moe", num_hidden_layers=1, num_experts=5)
    router = read_tensors(folder)[LAYER + "gate.weight"]
    router[1:3] = router[0]
    tiny.edit_tensors(folder, {LAYER + "gate.weight": router})
    return folder


def shape_of(hessian):
    return hessian / hessian.trace()


def test_an_experts_hessians_are_of_its_own_tokens_by_their_shares(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "_EXPERT_BATCHES", 3)
    source = SourceModel(families.build(tmp_path, "qwen3-moe", num_hidden_layers=1))
    tokens = torch.randint(3, tiny.VOCAB_SIZE, (60, 64), generator=torch.Generator().manual_seed(0))
    stream, (spec,) = Stream(source, tokens, CPU), source.architecture.blocks
    found = dict(block_moments(PlainBlock.read(source, spec, CPU), stream, advance=True))

    model, seen = original(tmp_path), []
    layer = model.model.layers[0]
    layer.mlp.experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    layer.register_forward_hook(lambda *call: seen.append(call[2].flatten(0, 1)))
    with torch.no_grad():
        model(tokens)
    x, chosen, shares, result = seen
    assert relative_error(torch.cat(stream.batches).flatten(0, 1), result) < 1e-5
    for index, expert in enumerate(spec.mlp.experts):
        rows, slots = (chosen == index).nonzero().T
        gate, up = (x[rows] @ layer.mlp.experts.gate_up_proj[index].detach().T).chunk(2, 1)
        wide = torch.nn.functional.silu(gate) * up / result[rows].norm(dim=1, keepdim=True)
        for matrix, inputs in ((expert.up, x[rows]), (expert.down, wide)):
            weighted = inputs * shares[rows, slots, None]
            expected = weighted.T @ weighted / len(x)
            expected.diagonal().add_(0.025 * expected.diagonal().mean())
            assert relative_error(found[matrix].hessian, expected) < 1e-4


@pytest.mark.slow
def test_exl3_stores_divided_ups_divided_and_the_engine_undoes_it(tmp_path, monkeypatch):
    def divided(config):
        model = qwen3_moe(config)
        return replace(model, blocks=tuple(replace(b, mlp=replace(b.mlp, up_divisor=128.0)) for b in model.blocks))

    source = families.build(tmp_path / "source", "qwen3-moe", num_hidden_layers=1, num_experts=2)
    undivided = logits(load(convert(source, tmp_path / "undivided", "exl3", 6, 8)), TOKENS)
    monkeypatch.setitem(FAMILIES, "Qwen3MoeForCausalLM", divided)
    out, name = convert(source, tmp_path / "out", "exl3", 6, 8), f"{LAYER}experts.1.up_proj."
    assert relative_error(128 * decode(read_tensors(out), name)[:64], read_tensors(source)[name + "weight"]) < 0.05
    assert divergence(undivided, logits(load(out), TOKENS)) < 1e-3


@pytest.mark.parametrize("name", ["exl2", pytest.param("exl3", marks=pytest.mark.slow)])
def test_experts_share_a_layout_and_an_idle_one_is_rounded_as_well_as_the_others(tmp_path, name):
    source = with_an_idle_expert(tmp_path / "source")
    before, after = read_tensors(source), read_tensors(convert(source, tmp_path / "out", name, 4.6))
    for part in ("gate", "up", "down"):
        names = [f"{LAYER}experts.{index}.{part}_proj." for index in range(5)]
        widths = [
            after[each + "q_groups"].tolist() if name == "exl2" else after[each + "trellis"].shape for each in names
        ]
        assert widths == widths[:1] * 5
        weights = [before[each + "weight"] for each in names]
        errors = [
            relative_error(decode(after, n)[: len(w), : w.shape[1]], w) for n, w in zip(names, weights, strict=True)
        ]
        assert errors[2] < 1.15 * max(errors[:2] + errors[3:]) < 0.3
    if name == "exl2":
        entries = [x.tolist() for key, x in after.items() if re.search(r"(gate|up)_proj\.q_invperm", key)]
        assert entries == entries[:1] * 10 and entries[0] != sorted(entries[0])


def test_an_idle_expert_is_calibrated_on_the_tokens_that_nearly_chose_it(tmp_path):
    """With the weights of expert 0, whose tokens those are, it gets much the same Hessian."""
    with_an_idle_expert(tmp_path)
    tensors, first = read_tensors(tmp_path), LAYER + "experts.0."
    tiny.edit_tensors(
        tmp_path, {k.replace(first, LAYER + "experts.2."): x.clone() for k, x in tensors.items() if first in k}
    )
    source = SourceModel(tmp_path)
    tokens = torch.randint(3, tiny.VOCAB_SIZE, (12, 64), generator=torch.Generator().manual_seed(0))
    (spec,) = source.architecture.blocks
    found = dict(block_moments(PlainBlock.read(source, spec, CPU), Stream(source, tokens, CPU)))
    for used, idle in zip(spec.mlp.experts[0].matrices, spec.mlp.experts[2].matrices, strict=True):
        used, idle = found[used].hessian, found[idle].hessian
        assert 0 < idle.trace() < 0.02 * used.trace()  # it must not draw bits to its layer
        uninformed = relative_error(shape_of(torch.eye(len(used))), shape_of(used))
        assert relative_error(shape_of(idle), shape_of(used)) < 0.8 * uninformed


def test_many_experts_get_more_text(tmp_path):
    assert tokens_wanted(SourceModel(families.build(tmp_path, "qwen3-moe", num_experts=32))) == 10 * 64 * 32 // 2


def test_rates_count_every_copy():
    attention, expert = MatrixSpec("attention", 2048, 4096), MatrixSpec("expert", 2048, 512)
    copies = {
        MatrixSpec(f"{m.name}{n}", m.in_features, m.out_features): count
        for n in range(40)
        for m, count in ((attention, 1), (expert, 256))
    }
    rates = choose_rates(dict.fromkeys(copies, 1.0), copies, 3.3)
    stored = sum(
        count * (m.size * rates[m] + 16 * (m.in_features + m.out_features) + 32) for m, count in copies.items()
    )
    assert abs(stored / sum(count * matrix.size for matrix, count in copies.items()) - 3.3) < 0.02


@pytest.mark.parametrize("name", SCHEMES)
def test_a_damaged_router_is_refused_before_any_work(tmp_path, name):
    source = families.build(tmp_path / "source", "qwen3-moe", num_hidden_layers=1)
    tiny.edit_tensors(source, {LAYER + "gate.weight": torch.full((6, 128), torch.nan)})
    with pytest.raises(KodkodError, match=r"mlp\.gate\.weight' in .* holds NaN"):
        convert(source, tmp_path / "out", name, text=TEXT)
    assert not (tmp_path / "out").exists()
