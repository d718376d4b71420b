"""What Qwen4 has beyond the tests of every family: its config, its table of n-grams, and its state."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.headers import Entry
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.errors import KodkodError
from kodkod.kernels.reference.dequantize import codebook_values
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import Adapter, Drafting, Sampling
from kodkod.system.units import GB
from tests import families, tiny
from tests.commands.plan.test_command import plan, text  # noqa: F401
from tests.engine.forward import load, logits
from tests.engine.lora import adapters
from tests.engine.scripted import run
from tests.engine.tier import test_second_tier as tier
from tests.engine.tier.chats import assert_same, take_turns
from tests.models.test_family_serving import (
    FP16_TOLERANCE,
    TOKENS,
    assert_close,
    assert_replies_match,
    request,
    start,
    stepped_down,
)
from tests.tiny import ABSENT

# Qwen3.8-Flash-Next's values, as several public programs repeat them.
TEXT = {
    "model_type": "qwen4_exp_text", "num_hidden_layers": 48, "hidden_size": 2560, "vocab_size": 248320,
    "max_position_embeddings": 262144, "eos_token_id": 248044, "rms_norm_eps": 1e-6, "mtp_num_hidden_layers": 1,
    "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256, "output_gate_type": "sigmoid",
    "rope_parameters": {"partial_rotary_factor": 0.25, "rope_theta": 10**7, "rope_type": "default"},
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
    "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_n_heads": 4, "indexer_budget": 2048,
    "indexer_compress_ratio": 4, "linear_num_value_heads": 48, "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "hc_count": 4, "hc_lowrank": 320,
    "ple_layer_ids": [2], "ple_embed_dim": 2560, "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8,
    "split_ngram_parts": 128, "num_experts": 512, "moe_intermediate_size": 640, "num_experts_per_tok": 10,
    "shared_expert_intermediate_size": 640,
}  # fmt: skip
SHALLOW = TEXT | {"num_hidden_layers": 4, "layer_types": TEXT["layer_types"][:4], "num_experts": 16}
NAME, PROMPT = "qwen4-exp", TOKENS[:60]
TABLE = "model.language_model.layers.0.ple.ple_embedding"
slow, wide = pytest.mark.slow, pytest.mark.wide


def wrapped(text):  # noqa: F811
    return {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp", "text_config": text}


@wide
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("Qwen4Exp", SHALLOW),
        *(
            (kind, {"num_hidden_layers": 4, "hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 64})
            for kind in ("Qwen4", "Qwen4Moe")
        ),
    ],
)
def test_the_reader_describes_what_transformers_builds(kind, values):
    """Qwen4 and Qwen4Moe have no published config, so they try the defaults."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    with torch.device("meta"):
        built = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}TextConfig")(**values))
    saved, dtypes = revert_weight_conversion(built, built.state_dict()), {torch.float32: "F32", torch.int64: "I64"}
    entries = {key: Entry(Path(kind), dtypes[x.dtype], tuple(x.shape), 0, x.nbytes) for key, x in saved.items()}
    checkpoint = Checkpoint.of_headers(Path(kind), values | {"architectures": [f"{kind}ForCausalLM"]}, [entries])
    model = architecture_of(checkpoint)
    StoredModel(checkpoint, model)  # finds each tensor, and checks its shape
    parts, indexer = (*model.blocks, model.norm), built.model.layers[3].self_attn.indexer
    described = sum(math.prod(shape) for part in parts for shape in part.plain.values()) + 2 * model.head.size
    described += model.norm.width + sum(
        sum(n.width for n in b.norms) + sum(m.size for m in b.matrices) for b in model.blocks
    )
    assert described == sum(x.numel() for key, x in saved.items() if "ple_embedding" not in key)
    sparse = model.blocks[3].attention
    assert (sparse.block, sparse.block * sparse.kept) == (indexer.compress_ratio, indexer.token_budget)
    assert len(sparse.rope.frequencies) == len(built.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "tanh"),
        ("hc_count", 1),
        ("indexer_kv_heads", 2),
        ("indexer_head_dim", 32),
        ("indexer_compress_ratio", 3),
        ("indexer_budget", 2047),
        ("indexer_n_heads", None),
        ("ple_layer_ids", [4]),
        ("ple_layer_ids", [0]),
        ("ple_embed_dim", 100),
        ("eos_token_id", []),
        ("layer_types", ["sliding_attention"] * 4),
    ],
)
def test_a_wrong_config_is_refused_by_its_key(key, value):
    with pytest.raises(KodkodError, match=f"'{key}'"):
        read_architecture(wrapped(SHALLOW | {key: value}), "tiny")


@slow
def test_flash_next_fits_24_gb_with_its_experts_in_memory_and_its_table_on_disk(plan, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("kodkod.engine.devices.budgets.available_ram", lambda: 64 * GB)
    (tmp_path / "config.json").write_text(json.dumps(wrapped(TEXT)))
    found = plan(
        tmp_path / "config.json", "--bpw", "3", "--gpus", "24", "--max-seq-len", 65536, "--cpu-moe-offload-layers", 40
    )
    assert found["fits"]


@wide
def test_an_end_token_cuts_the_n_grams_and_the_first_of_several_counts(tmp_path):
    folder, tokens = families.build(tmp_path, "qwen4-moe", eos_token_id=[tiny.EOS, 7]), list(PROMPT)
    tokens[5] = tokens[20] = tokens[21] = tokens[36] = tokens[57] = tiny.EOS
    tokens[10] = 7
    torch.testing.assert_close(
        logits(load(folder), tokens), families.expected_logits(folder, tokens), atol=0.02, rtol=0
    )


@slow
def test_an_adapter_equals_its_merged_model(tmp_path):
    folder = families.build(tmp_path / "model", "qwen4")
    adapter = adapters.random_adapter(tmp_path / "lora", folder, target_modules="all-linear")
    got = logits(load(folder, max_seq_len=64, adapters=(Adapter(adapter, 0.5),)), PROMPT)
    update, stored = load_file(adapter / "adapter_model.safetensors"), load_file(folder / "model.safetensors")
    for key in (key for key in update if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        stored[name] = stored[name] + 0.5 * update[key.replace("lora_A", "lora_B")] @ update[key]
    assert any("index_qk_proj" in key for key in update)
    tiny.edit_tensors(folder, {name: x.clone() for name, x in stored.items()})
    assert_close(got, families.expected_logits(folder, PROMPT), "qwen4")


def _rings(rows, rate):
    """Random rows as ExLlamaV3 stores them, and their values, bit by bit as its format is described."""
    generator = torch.Generator().manual_seed(rate)
    stream, scales = (
        torch.randint(2, (rows, 32 * rate), generator=generator),
        (torch.rand(rows, 1, generator=generator) / 4).half(),
    )
    words = (stream.view(rows, -1, 16) << torch.arange(16)).sum(2).to(torch.int16)
    states = [
        sum(stream[:, (at - bit // rate) % 32 * rate + bit % rate] << bit for bit in range(16)) for at in range(32)
    ]
    values = codebook_values("mul1", torch.device("cpu"))[torch.stack(states, 1)].float() * scales
    return torch.cat([scales.view(torch.int16), words], 1), values


@wide
@pytest.mark.parametrize("form", [1, 3, 6, 8, "fp8", "whole"])
def test_a_table_in_any_form_gives_the_logits_of_its_values(tmp_path, form):
    folder, twin = (families.build(tmp_path / name, NAME) for name in ("model", "twin"))
    stored, name = load_file(folder / "model.safetensors"), f"{TABLE}.ngram_embedding"
    values = torch.cat([stored[f"{name}.shard_{index}.weight"] for index in (0, 1)])
    changes = {f"{name}.shard_{index}.weight": ABSENT for index in (0, 1)}
    if form == "whole":
        values = values.bfloat16()
        changes[f"{name}.weight"] = values
    elif form == "fp8":
        codes = (values * 8).to(torch.float8_e4m3fn)
        values, changes[f"{name}.weight_scale"] = codes.float() / 8, torch.tensor([1 / 8])
        changes |= {f"{name}.shard_{index}.weight": part.clone() for index, part in enumerate(codes.chunk(2))}
    else:
        (rings, values), biases = _rings(len(values), form), torch.linspace(-0.2, 0.2, 4 * 32).view(4, 32).half()
        changes |= {f"{name}.shard_{index}.trellis": part.clone() for index, part in enumerate(rings.split(100))}
        for old, new in (
            ("ngram_heads_offsets", "head_offsets"),
            ("ngram_heads_vocab_sizes", "head_vocab_sizes"),
            ("layer_multipliers",) * 2,
        ):
            changes |= {f"{TABLE}.{old}": ABSENT, f"{name}.{new}": stored[f"{TABLE}.{old}"].clone()}
        changes[f"{name}.head_bias"] = biases
        values += biases[
            torch.bucketize(torch.arange(len(values)), stored[f"{TABLE}.ngram_heads_offsets"][1:], right=True)
        ]
    tiny.edit_tensors(folder, changes)
    tiny.edit_tensors(
        twin, {f"{name}.shard_{index}.weight": x.float().clone() for index, x in enumerate(values.chunk(2))}
    )
    assert_close(logits(load(folder), PROMPT), families.expected_logits(twin, PROMPT), NAME)


@wide
@pytest.mark.parametrize(
    ("missing", "message"), [((1,), "a shard may be missing"), ((0, 1), "ngram_embedding.safetensors")]
)
def test_a_table_that_is_not_whole_is_refused(tmp_path, missing, message):
    folder = families.build(tmp_path, NAME)
    tiny.edit_tensors(folder, {f"{TABLE}.ngram_embedding.shard_{index}.weight": ABSENT for index in missing})
    with pytest.raises(KodkodError, match=message):
        load(folder)


@wide
def test_a_table_that_is_cut_short_while_in_use_is_an_error(tmp_path):
    model = load(families.build(tmp_path, NAME))
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(KodkodError, match="changed while it was in use"):
        logits(model, PROMPT)


@pytest.mark.parametrize("name", [pytest.param(NAME, marks=wide), pytest.param("qwen4-moe", marks=slow)])
def test_drafts_and_the_second_tier_change_nothing(tmp_path, name):
    """Each reply crosses the end of a page. A negative penalty makes it repeat itself, so lookup is often right."""
    options = tier.options_for(
        families.build(tmp_path, name), 256, draft=Drafting(tokens=5, dynamic=False, match_min=1)
    )
    turns = 100, 4, 2, 40, Sampling(temperature=0.0, frequency_penalty=-3.0)
    expected, _ = take_turns(tier.start(replace(options, cache_size=1024, sysmem_kv_cache=0, draft=None)), *turns)
    replies, read = take_turns(tier.start(options), *turns)
    assert_same(replies, expected, 1e-3)
    assert max(read[4:]) < 64 and all(reply.end.restored_tokens for reply in replies[4:])
    assert all(map(sum, zip(*(reply.end.drafts for reply in replies[:4]), strict=True)))  # accepted, and rejected


@slow
def test_a_prefill_leaves_the_snapshots_that_an_edit_goes_back_to(tmp_path):
    folder, prompt = families.build(tmp_path, NAME, max_position_embeddings=8192), (TOKENS * 9)[:5000]
    engine = start(folder, max_seq_len=5120, chunk_size=5120, sysmem_kv_cache=64, max_batch_size=2)
    run(engine, request(0, prompt, 1))
    edited = request(1, [*prompt[:2048], 5, 6], 3)
    (reply,), (alone,) = run(engine, edited), run(start(folder, max_seq_len=5120), edited)
    assert reply.end.cached_tokens == 2048
    assert_same([reply], [alone], 1e-3)


@slow
@pytest.mark.gpu(cards="3090,3090")
@pytest.mark.parametrize(
    "settings",
    [{"devices": ("cuda:0",), "cpu_moe_offload_layers": 1}, {"devices": ("cuda:0",), "gpu_layers": 2}],
    ids=["experts offloaded", "split"],
)
def test_parts_may_lie_on_other_devices(tmp_path, caplog, settings):
    """In the split, the second layer of n-grams reads its tokens on another device than the first."""
    folder, requests = families.build(tmp_path, "qwen4-moe"), [request(0, TOKENS[:34], 4)]
    engine = start(folder, max_seq_len=64, chunk_size=64, max_batch_size=1, **settings)
    assert_replies_match(requests, run(engine, *requests), folder, "qwen4-moe", FP16_TOLERANCE)
    assert engine._runner._graphs and not stepped_down(caplog)
