"""The ways to wire a block, against a Llama of transformers that is rewired to match."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers

from kodkod.models import registry
from kodkod.models.families.llama import llama
from kodkod.models.specs import Absent, NormSpec
from kodkod.quantize.forward.attention import Positions
from kodkod.quantize.forward.block import PlainBlock, PlainHead
from kodkod.quantize.source import SourceModel
from tests import tiny
from tests.engine.forward import load, logits
from tests.kernels.device import DEVICE, slow_if_virtual

TOKENS = list(range(5, 25))
CPU = torch.device("cpu")


def rewired(config):
    model = llama(config)
    none, (first, second, third, fourth, last) = NormSpec.identity(model.hidden_size), model.blocks
    blocks = (
        replace(first, mlp_norm=none, mlp=Absent()),
        replace(second, attention_norm=none, attention=Absent()),
        replace(third, attention_norm=none, mlp_norm=none),
        replace(fourth, mlp_norm=fourth.attention_norm, parallel=True),
        last,
    )
    return replace(model, blocks=blocks, embedding_norm=NormSpec.unweighted(model.hidden_size, 0.1))


@torch.no_grad()
def expected_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    (first, second, third, fourth, _), seen = model.model.layers, []
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: F.rms_norm(x, x.shape[-1:], eps=0.1))
    first.mlp.down_proj.weight.zero_()
    second.self_attn.o_proj.weight.zero_()
    third.input_layernorm = third.post_attention_layernorm = torch.nn.Identity()
    fourth.input_layernorm.register_forward_hook(lambda _, __, x: seen.append(x))
    fourth.post_attention_layernorm.register_forward_hook(lambda *_: seen.pop())
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "LlamaForCausalLM", rewired)
    return tiny.dense(tmp_path, num_hidden_layers=5)


@pytest.mark.parametrize("kernels", ["reference", "auto", slow_if_virtual("tuned")])
def test_a_block_may_lack_a_half_or_its_norms_or_run_its_halves_in_parallel(folder, kernels):
    device, tolerance = (str(DEVICE), 0.08) if kernels == "tuned" else ("cpu", 0.02)
    got = logits(load(folder, devices=(device,), max_seq_len=64, kernels=kernels), TOKENS, decodes=2)
    assert (got.cpu() - expected_logits(folder)).abs().max() < tolerance


def test_the_converter_runs_the_same_blocks(folder):
    source = SourceModel(folder)
    x = source.embed(torch.tensor([TOKENS]))
    for spec in source.architecture.blocks:
        x = PlainBlock.read(source, spec, CPU)(x, Positions(len(TOKENS))).result
    assert (PlainHead(source, CPU).logits(x[0]) - expected_logits(folder)).abs().max() < 1e-3
