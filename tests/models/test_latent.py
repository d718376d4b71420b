"""The families with latent attention, beyond what is tested of every family."""

import contextlib
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import Context
from kodkod.engine.loading.loader import load_base
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import Adapter, CacheMode
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.commands.convert.runs import TEXT, convert, divergence
from tests.engine import test_alike_rows as alike
from tests.engine.draft.mtp import test_glm as mtp
from tests.engine.forward import load, logits
from tests.engine.loading import test_footprint as footprint
from tests.engine.lora import adapters
from tests.engine.parallel.threads import Ranks
from tests.engine.scripted import run
from tests.engine.tier import test_second_tier as tier
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, marked
from tests.models.published import PUBLISHED
from tests.models.test_family_loading import PROMPT, rewrite
from tests.models.test_family_serving import (
    FP16_TOLERANCE,
    TOKENS,
    assert_close,
    assert_near,
    assert_replies_match,
    request,
    start,
)
from tests.vectors import relative_error

GLM, slow = "glm4-moe-lite", pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_lora_rank": 1024}, "'kv_lora_rank' above 512"),
        ({"qk_rope_head_dim": 63}, "'qk_rope_head_dim' to 63"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' to 0.5"),
        ({"scoring_func": "softmax"}, "'scoring_func' to 'softmax'"),
        ({"topk_method": "greedy"}, "'topk_method' to 'greedy'"),
        ({"moe_layer_freq": 2}, "'moe_layer_freq' to 2"),
        ({"mlp_layer_types": ["dense"]}, "for each layer"),
    ],
)
def test_other_mathematics_is_refused_by_its_key(settings, message):
    with pytest.raises(KodkodError, match=message):
        read_architecture(PUBLISHED["GLM-4.7-Flash"] | settings, "tiny")


def stacked(tensors):
    """As Mistral Small 4 is published."""
    for stem in {name.partition(".experts.")[0] + ".experts" for name in tensors if re.search(r"\.experts\.\d", name)}:
        count = sum(name.startswith(stem) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{index}.{part}_proj.weight") for index in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return tensors


@slow
def test_mistral_loads_and_converts_as_it_is_published(tmp_path):
    """In FP8, with one scale for each matrix and for each expert of a stack."""
    twin, packed = families.build(tmp_path / "twin", "mistral4"), {}

    def rounded(tensors):
        tensors = stacked(tensors)
        for name in [name for name in tensors if re.match(r"language_model.*_proj", name)]:
            scale = tensors[name].abs().amax((-1, -2), keepdim=True).div(448).bfloat16()
            packed[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[name], own = packed[name].float() * scale, scale if scale.ndim == 3 else scale.squeeze()
            inputs = name.replace(".weight", ".activation_scale") if scale.ndim == 2 else f"{name}_activation_scale"
            packed.update({f"{name}_scale_inv": own, inputs: torch.ones_like(own).squeeze()})
        return tensors

    rewrite(twin, rounded)
    rewrite(folder := shutil.copytree(twin, tmp_path / "fp8"), lambda tensors: tensors | packed)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tiny.edit_config(folder, quantization_config=settings)
    expected = families.expected_logits(twin, PROMPT)
    assert_close(logits(load(folder), PROMPT), expected, "mistral4")
    assert_near(logits(load(folder, kernels="auto"), PROMPT), expected, "mistral4")
    mtp.convert_fast(folder, tmp_path / "out", 8, 8)
    assert divergence(expected, logits(load(tmp_path / "out"), PROMPT)) < 0.1


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mlp_layer_types": ["sparse", "dense"], "n_shared_experts": 2, "tie_word_embeddings": True},
        {"kv_lora_rank": 20, "q_lora_rank": 12, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 14},
    ],
    ids=["layers", "sizes"],
)
def test_other_checkpoints_of_glm(tmp_path, settings):
    folder = families.build(tmp_path, GLM, **settings)
    assert_close(logits(load(folder, kernels="auto"), PROMPT), families.expected_logits(folder, PROMPT), GLM)


@slow
@pytest.mark.parametrize(("mode", "bits"), [(CacheMode(), 16), (CacheMode(4, 4), 4.5), (CacheMode(6, 3), 6.5)], ids=str)
def test_a_token_takes_one_latent_and_one_rotary_key(tmp_path, mode, bits):
    (block, _) = load(families.build(tmp_path, GLM), kernels="auto", cache_mode=mode).segments[0].blocks
    assert sum(x[0].nbytes for x in block.attention.cached().by_page) == 64 * (64 * bits / 8 + 32 * 2)


@slow
@pytest.mark.parametrize(
    ("kernels", "converted", "tolerance"),
    [("auto", False, 3e-3), ("reference", True, 0.35), pytest.param("portable", False, 2e-2, marks=pytest.mark.gpu)],
)
def test_each_guess_of_the_mtp_head_has_transformers_logits(tmp_path, monkeypatch, kernels, converted, tolerance):
    source = folder = mtp.with_head(tmp_path, GLM)
    config = families._loaded(source).config  # transformers does not know that this family has a head
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    if converted:  # which leaves the head with 4 bits
        mtp.convert_fast(source, folder := tmp_path / "out", 8, 8)
    guesses, got = mtp.guessed(folder, kernels, monkeypatch, str(DEVICE) if kernels == "portable" else "cpu")
    offered = got.isfinite()
    assert relative_error(got[offered], mtp.expected_logits(source, guesses)[offered]) < tolerance


@slow
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_drafts_change_no_bit_on_a_cpu(tmp_path, kernels):
    alike.assert_alike(families.build(tmp_path, GLM), 16, kernels=kernels, cache_mode=CacheMode(4, 4))


@slow
def test_the_second_tier_restores_latents(tmp_path, monkeypatch):
    monkeypatch.setattr(tier.store, "ThreadPoolExecutor", tier.Latest)
    options = tier.options_for(families.build(tmp_path, GLM), cache_mode=CacheMode(4, 4))
    tier.assert_only_new_tokens_are_read(tier.start, options, 206, tolerance=0, chats=3)


@slow
@pytest.mark.parametrize("name", [GLM, "deepseek-v3"])
def test_an_adapter_equals_its_merged_model_on_one_rank_and_on_two(tmp_path, name):
    folder, update = families.build(tmp_path / "model", name), {}
    whole = adapters.random_adapter(tmp_path / "lora", folder)
    for key, x in load_file(whole / "adapter_model.safetensors").items():
        update[key.removeprefix("base_model.model.")] = x
    kept = {key: x if "self_attn" in key else tiny.ABSENT for key, x in update.items()}
    given = (Adapter(adapters.random_adapter(tmp_path / "lora", folder, tensors=kept), 0.5),)
    alone = logits(load(folder, max_seq_len=64, adapters=given), PROMPT)
    shared = Ranks(folder, (1, 1), context=Context(64, 64), adapters=given).run(lambda share: logits(share, PROMPT))

    def merged(tensors):
        for key in (key for key in update if "lora_A" in key and "self_attn" in key):
            tensors[key.replace(".lora_A", "")] += 0.5 * update[key.replace("lora_A", "lora_B")] @ update[key]
        return tensors

    rewrite(folder, merged)
    for got in (alone, shared):
        assert_close(got, families.expected_logits(folder, PROMPT), name)


@slow
def test_an_adapter_of_the_latents_projection_is_refused(tmp_path):
    folder, name = families.build(tmp_path / "model", GLM, num_hidden_layers=1), "model.layers.0.self_attn.kv_b_proj"
    pair = {f"{name}.lora_A.weight": torch.ones(4, 64), f"{name}.lora_B.weight": torch.ones(320, 4)}
    with pytest.raises(KodkodError, match=r"cannot adapt .*kv_b_proj"):
        load(folder, adapters=(Adapter(adapters.random_adapter(tmp_path / "lora", folder, tensors=pair)),))


@slow
@pytest.mark.parametrize("kernels", ["auto", "reference", "tuned"])
@pytest.mark.parametrize("chunk", [256, 512])
def test_steps_stay_within_the_planned_scratch(tmp_path, kernels, chunk):
    """Heads are wide here, so that their temporaries are the largest."""
    sizes = {"num_attention_heads": 20, "num_key_value_heads": 20, "kv_lora_rank": 256, "num_hidden_layers": 1}
    folder = families.quantized(tmp_path, GLM, "exl2", **sizes)
    options = footprint.options_for(folder, kernels, chunk_size=chunk)
    with footprint.only_allocating() if kernels == "tuned" else contextlib.nullcontext():
        base = load_base(Checkpoint(folder), options)
        with footprint.Peak() as peak:
            if kernels == "tuned":  # whose logits mean nothing here
                logits(base.model, TOKENS[:500], chunk=chunk, decodes=2)
            else:
                footprint.heavy_traffic(Engine(base.model, Tokenizer(folder), base.options, graphs=False), 0)
    assert peak.bytes <= footprint.planned(base).scratch


@slow
def test_mistral_converts_to_exl3(tmp_path):
    source = families.build(tmp_path / "source", "mistral4", num_hidden_layers=1, n_routed_experts=2)
    out, tokens = convert(source, tmp_path / "out", "exl3", 6, 8), Tokenizer(source).encode(TEXT)[-200:]
    assert divergence(families.expected_logits(source, tokens), logits(load(out), tokens)) < 0.05


@marked(SLOW_IF_VIRTUAL)
def test_packed_weights_and_a_long_prefill_on_a_gpu(tmp_path, caplog):
    """The one layer is dense. Its queries do not lie on EXL3's blocks, nor does its rotary key."""
    folder = families.quantized(tmp_path, GLM, "exl3", num_hidden_layers=1, qk_nope_head_dim=32, kv_lora_rank=160)
    model = load(folder, devices=(str(DEVICE),), max_seq_len=320, kernels="portable", cache_mode=CacheMode(8, 8))
    got = logits(model, TOKENS[:280], chunk=270, decodes=3)
    assert_near(got, families.expected_logits(folder / "twin", TOKENS[:280]), "llama")
    assert "slower" not in caplog.text


@slow
@pytest.mark.gpu(cards="3090,3090")
def test_layers_split_over_two_cards_in_graphs(tmp_path, caplog):
    folder = families.quantized(tmp_path, GLM, "exl2", mlp_layer_types=["dense"] * 2)
    settings = {"max_seq_len": 128, "chunk_size": 16, "max_batch_size": 1, "kernels": "tuned"}
    engine = start(folder, devices=("cuda:0", "cuda:1"), **settings)
    requests = [request(0, list(range(3, 23)), 6)]
    replies = run(engine, *requests)
    assert_replies_match(requests, replies, folder / "twin", "llama", FP16_TOLERANCE)
    assert engine.info.summary.count("1 layer on cuda") == 2
    assert engine._runner._graphs and "slower" not in caplog.text
