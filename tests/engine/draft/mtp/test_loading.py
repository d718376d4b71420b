"""Which loads get an MTP head, and what the plan counts for it."""

import logging
import math

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.draft.mtp.chain import Chain
from kodkod.engine.loading.loader import load_base
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.errors import KodkodError
from kodkod.protocol.types import Drafting, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.engine.draft.mtp.test_accepted import HEAD_ALONE, engine_for
from tests.engine.draft.mtp.test_logits import with_head
from tests.engine.forward import load
from tests.engine.loading.test_footprint import Peak, heavy_traffic, held_bytes, options_for, planned
from tests.engine.scripted import run


def has_head(folder, head):
    return load(folder, draft=Drafting(head=head), max_seq_len=64).segments[-1].mtp is not None


def test_the_tensors_decide_and_not_the_config(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    unpromised = with_head(tmp_path, "qwen3.5", "plain")[0]
    assert has_head(unpromised, "auto") and not has_head(unpromised, "off")
    promised = families.build(tmp_path / "promised", "qwen3.5", mtp_num_hidden_layers=1)
    assert not has_head(promised, "auto") and "Drafting by lookup alone, since promised has no mtp.fc" in caplog.text
    with pytest.raises(KodkodError, match=r"draft_mode is mtp, but promised has no mtp\.fc .* leave draft_mode out"):
        has_head(promised, "required")


def test_a_family_without_heads_is_refused_only_if_one_is_asked_for(tmp_path, caplog):
    folder = tiny.dense(tmp_path)
    assert not has_head(folder, "auto") and not caplog.text
    with pytest.raises(KodkodError, match=r"draft_mode is mtp, but kodkod knows no MTP head for .* Llama"):
        has_head(folder, "required")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("mtp.fc.weight", tiny.ABSENT), ("mtp.layers.0.mlp.experts.gate_up_proj", torch.ones(6, 8, 8))],
    ids=["missing", "misshapen"],
)
def test_a_damaged_head_does_not_keep_the_model_from_loading(tmp_path, caplog, name, tensor):
    folder, stem = with_head(tmp_path, "qwen3.5-moe", "plain")[0], name.removesuffix(".weight")
    tiny.edit_tensors(folder, {name: tensor})
    assert not has_head(folder, "auto") and "MTP head cannot be used" in caplog.text and stem in caplog.text
    with pytest.raises(KodkodError, match=f"draft_mode is mtp, .*{stem}"):
        has_head(folder, "required")


@pytest.mark.parametrize(
    ("format", "suffix", "factor"), [("exl2", "q_invperm", 0), ("exl3", "svh", math.nan)], ids=["order", "scales"]
)
def test_nor_does_damage_that_shows_only_as_the_head_is_read(tmp_path, caplog, format, suffix, factor):
    """Scales that are not finite would fail a GPU's self-check, and so cost the whole model its graphs."""
    folder, name = with_head(tmp_path, "qwen3.5", format)[0], f"mtp.fc.{suffix}"
    tiny.edit_tensors(folder, {name: Checkpoint(folder).read(name) * factor})
    options = LoadOptions(folder, 128, devices=("cpu",), kernels="reference", draft=Drafting(head="auto"))
    swapper = AdapterSwapper(load_base(Checkpoint(folder), options), Tokenizer(folder))
    assert "MTP head cannot be used" in caplog.text and "mtp.fc" in caplog.text and "MTP" not in swapper.info.summary
    assert len(run(swapper.engine, Request(0, (5, 6, 7), 3, ignore_eos=True))[0].tokens) == 3
    with pytest.raises(KodkodError, match=r"draft_mode is mtp, .*mtp\.fc.* leave draft_mode out"):
        has_head(folder, "required")


@pytest.mark.wide
@pytest.mark.parametrize("fault", ["wrong", "not finite", "raising"])
def test_a_reply_keeps_its_bits_whatever_the_head_does(tmp_path, monkeypatch, fault):
    folder, _, tensors = with_head(tmp_path, "qwen3.5-moe", "plain")
    if fault == "not finite":
        tiny.edit_tensors(folder, {"mtp.fc.weight": tensors["mtp.fc.weight"] * math.nan})
    elif fault == "raising":
        monkeypatch.setattr(Chain, "_link", lambda *_: 1 / 0)
    samplings = Sampling(temperature=0.0), Sampling(seed=3)
    asked = [
        Request(id, tuple(range(5, 60)), 20, each, ignore_eos=True, logprobs=0) for id, each in enumerate(samplings)
    ]
    plain, drafted = (run(engine_for(folder, draft=draft), *asked) for draft in (None, HEAD_ALONE))
    assert [reply.logprobs for reply in drafted] == [reply.logprobs for reply in plain]
    assert all((reply.end.drafts[1] > 0) == (fault != "raising") for reply in drafted)


@pytest.mark.wide
def test_the_plan_counts_what_a_head_holds_and_uses(tmp_path):
    folder, held, plans = with_head(tmp_path, "qwen3.5", "exl2")[0], [], []
    for head in ("off", "required"):
        options = options_for(folder, "auto", draft=Drafting(tokens=3, dynamic=False, head=head))
        base = load_base(Checkpoint(folder), options)
        engine = Engine(base.model, Tokenizer(folder), base.options, graphs=False)
        held.append(held_bytes(engine))
        plans.append(planned(base))
    assert held[1] - held[0] == pytest.approx(plans[1].held - plans[0].held, rel=0.01)
    with Peak() as peak:
        heavy_traffic(engine, 0, length=300)
    assert peak.bytes <= plans[1].scratch
