"""Whole quantized models, against the same weights as floats: on each backend, adapted, shared and converted."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.loading.loader import load_base
from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, LoadOptions
from kodkod.quantize.source import SourceModel
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.convert.runs import convert, digests
from tests.engine.formats.packed import SQUARE, gguf_twins, layer_twins
from tests.engine.forward import load, logits
from tests.engine.loading.test_footprint import held_bytes, only_allocating, planned
from tests.engine.loading.test_offload import assert_close_to_the_reference
from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.threads import Ranks
from tests.engine.test_generation import start
from tests.vectors import relative_error

TOKENS = [5, 300, 17, 383, 0, 129, 64, 200, 9, 250, 31, 7]
SMALL = {"max_seq_len": 64, "chunk_size": 16, "max_batch_size": 1}
WIDTHS = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 4}
MIXED = {"q_proj": "Q4_K", "k_proj": "IQ3_S", "v_proj": "Q6_K", "o_proj": "Q5_K", "embed_tokens": "Q6_K"}
MIXED |= {"gate_proj": "IQ4_XS", "up_proj": "IQ4_XS", "down_proj": "Q2_K"}
MODELS = ["gguf", "awq_g32", "ct_w4a16_asym", "ct_w8a16", "ct_fp8_rows", "ct_nvfp4", "gptq_3_asym_actorder"]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}


def pair(folder, name, **overrides):
    if name == "gguf":
        return gguf_twins(folder, MIXED, **WIDTHS | {"tie_word_embeddings": True, "num_hidden_layers": 1} | overrides)
    return layer_twins(folder, name, attention_bias=True, **overrides)


def with_experts(folder, name, **overrides):
    def build(folder, **sizes):
        """Qwen3's experts in place of each MLP."""
        tiny.dense(folder, "qwen3", architectures=["Qwen3MoeForCausalLM"], norm_topk_prob=True, **sizes)
        edits, generator = {}, torch.Generator().manual_seed(0)
        for key, weight in load_file(folder / "model.safetensors").items():
            if ".mlp." in key:
                edits |= {key.replace(".mlp.", f".mlp.experts.{at}."): weight.roll(at, 0) for at in range(4)}
                edits[key] = tiny.ABSENT
                edits[f"{key.split('.mlp.')[0]}.mlp.gate.weight"] = torch.randn(
                    4, sizes["hidden_size"], generator=generator
                )
        tiny.edit_tensors(folder, edits)
        return folder

    inner = (WIDTHS if name == "gguf" else SQUARE)["intermediate_size"]
    return pair(folder, name, build=build, **EXPERTS | {"moe_intermediate_size": inner} | overrides)


def scores(folder, **options):
    return logits(load(folder, **SMALL | options), TOKENS, decodes=2).cpu()


def default_or_wide(names):
    return [names[0], *(pytest.param(name, marks=pytest.mark.wide) for name in names[1:])]


@pytest.mark.parametrize("name", default_or_wide(MODELS))
def test_logits_with_an_adapter(name, tmp_path):
    packed, plain = pair(tmp_path, name)
    adapters = (Adapter(random_adapter(tmp_path / "adapter", plain)),)
    bare, adapted = scores(plain), scores(plain, adapters=adapters)
    assert relative_error(scores(packed), bare) < 1e-3
    assert relative_error(scores(packed, adapters=adapters), adapted) < 1e-3 < 0.1 < relative_error(bare, adapted)


@pytest.mark.parametrize("name", default_or_wide(MODELS))
def test_logits_on_several_ranks(name, tmp_path):
    packed, plain = pair(tmp_path, name)
    ranks = Ranks(packed, (2, 3, 3) if name == "gguf" else (1, 1))
    assert relative_error(ranks.run(lambda model: logits(model, TOKENS)), scores(plain)) < 1e-3


@pytest.mark.wide
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("make", [pair, with_experts])
def test_logits_on_the_cpu_kernels(make, name, tmp_path, caplog):
    packed, plain = make(tmp_path, name)
    assert relative_error(scores(packed, kernels="auto"), scores(plain)) < 2e-2
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.gpu(cards="3090,3090")
@pytest.mark.parametrize(
    ("make", "name", "options"),
    [
        (pair, "gguf", {"devices": ("cuda:0", "cuda:1")}),
        (pair, "gptq_3_asym_actorder", {"gpu_layers": 1}),
        (with_experts, "ct_nvfp4", {"cpu_moe_offload_layers": 1}),
    ],
    ids=["split", "layers-offloaded", "experts-offloaded"],
)
def test_generation_on_gpus(make, name, options, tmp_path, caplog):
    options = (
        {
            "devices": ("cuda:0",),
        }
        | SMALL
        | options
    )
    packed, plain = make(tmp_path, name, num_hidden_layers=2)
    adapters = {"adapters": (Adapter(random_adapter(tmp_path / "adapter", plain)),)} if name == "gguf" else {}
    assert_close_to_the_reference(start(packed, **options, **adapters), plain, tuple(TOKENS), 0.05, **adapters)
    assert not caplog.text


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["auto", "tuned", "portable"])
@pytest.mark.parametrize(("make", "name"), [(pair, "gguf"), (pair, "ct_w8a16"), (with_experts, "ct_mxfp4")])
def test_planned_memory_is_what_the_weights_take(make, name, backend, tmp_path):
    packed, _ = make(tmp_path, name)
    with nullcontext() if backend == "auto" else only_allocating():
        base = load_base(Checkpoint(packed), LoadOptions(packed, devices=("cpu",), kernels=backend, **SMALL))
        engine = Engine(base.model, Tokenizer(packed), base.options, graphs=False)
    assert held_bytes(engine) == pytest.approx(planned(base).held, rel=0.05)


@pytest.mark.parametrize(("name", "bits"), [("awq_g32", 4 + 20 / 32), ("ct_fp8_rows", 8.125), ("ct_mxfp4", 4.25)])
def test_the_bitrate_is_that_of_the_files(name, bits, tmp_path):
    checkpoint = Checkpoint(layer_twins(tmp_path, name, ignored=("lm_head", "embed_tokens"))[0])
    assert StoredModel(checkpoint, architecture_of(checkpoint)).bits_per_weight == bits


@pytest.mark.parametrize("name", ["fp8_small_blocks", "ct_mxfp4"])
def test_a_source_is_decoded(name, tmp_path):
    packed, plain = (SourceModel(folder) for folder in with_experts(tmp_path, name))
    assert not packed.left_out
    for matrix in (*plain.matrices, plain.architecture.head):
        assert torch.equal(packed.weight(matrix), plain.weight(matrix))


@pytest.mark.wide
def test_fp8_converts_as_its_decoded_weights_do(tmp_path):
    packed, plain = layer_twins(tmp_path, "ct_fp8_rows", num_hidden_layers=1)
    (packed / "hf_quant_config.json").write_text("{}")
    for folder in (packed, plain):
        convert(folder, tmp_path / f"{folder.name}-out", "exl2")
    assert digests(tmp_path / "packed-out") == digests(tmp_path / "plain-out")


@pytest.mark.parametrize("name", ["awq_g32", "ct_nvfp4"])
def test_other_formats_are_no_source(name, tmp_path):
    with pytest.raises(KodkodError, match="already quantized"):
        SourceModel(layer_twins(tmp_path, name)[0])


@pytest.mark.wide
def test_the_cpu_holds_a_tied_table_once(tmp_path):
    packed, plain = pair(tmp_path, "gguf")
    (segment,) = load(packed, **SMALL, kernels="auto").segments
    ids, expected = torch.tensor(TOKENS, dtype=torch.int32), load_file(plain / "model.safetensors")
    assert not segment.embedding.table.pieces
    assert relative_error(segment.embedding(ids), expected["model.embed_tokens.weight"][ids]) < 1e-6
