"""What is particular to Qwen3-Next and to the families with Mamba-2."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion

from kodkod.checkpoint.headers import Entry
from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.bench.source import first_layers
from kodkod.engine.devices.placement import Context
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.errors import KodkodError
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import Adapter
from tests import families, tiny
from tests.engine.draft.mtp import test_logits as drafts
from tests.engine.forward import load, logits
from tests.engine.parallel.threads import Ranks
from tests.models.test_family_loading import PROMPT, rewrite
from tests.models.test_family_serving import FP16_TOLERANCE, assert_close
from tests.models.test_published import resaved, transformers_config
from tests.vectors import relative_error

wide, slow = pytest.mark.wide, pytest.mark.slow

NANO = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_hidden_layers": 52,
    "hidden_size": 2688,
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "expand": 2,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-5,
    "rope_theta": 10000,
    "sliding_window": None,
}
NEXT = {  # transformers' defaults are those of Qwen3-Next-80B-A3B
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "hidden_size": 2048,
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def weights_in(model):
    norms = [model.norm, *(norm for block in model.blocks for norm in block.norms)]
    blocks = sum(sum(m.size for m in b.matrices) + sum(map(math.prod, b.plain.values())) for b in model.blocks)
    return 2 * model.head.size + sum(norm.width for norm in norms) + blocks


def test_nemotrons_layers_are_paired_into_blocks():
    model = read_architecture(NANO, "nano")
    assert (len(model.blocks), len(model.attentions), model.positions) == (29, 6, 262144)
    assert weights_in(model) / 1e9 == pytest.approx(31.6, abs=0.05)


@slow
@pytest.mark.parametrize("layout", [copy.copy, resaved], ids=["published", "resaved"])
@pytest.mark.parametrize(
    "values",
    [NANO | {"hybrid_override_pattern": "MEMEM*E", "num_hidden_layers": 7}, NEXT | {"num_hidden_layers": 4}],
    ids=["nemotron", "qwen"],
)
def test_a_reader_describes_what_transformers_builds(values, layout):
    with torch.device("meta"):
        theirs = getattr(transformers, values["architectures"][0])(transformers_config(values))
    saved = revert_weight_conversion(theirs, theirs.state_dict())
    entries = {key: Entry(Path("model"), "BF16", tuple(x.shape), 0, 2 * x.numel()) for key, x in saved.items()}
    model = architecture_of(checkpoint := Checkpoint.of_headers(Path("model"), layout(values), [entries]))
    StoredModel(checkpoint, model)
    assert weights_in(model) == sum(x.numel() for x in saved.values())
    assert model.blocks[0].mlp.active == theirs.config.num_experts_per_tok


@pytest.mark.parametrize(
    "changes",
    [
        {"hybrid_override_pattern": "M*X"},
        {"hybrid_override_pattern": "MEME"},
        {"layers_block_type": ["attention", "conv"]},
        {"mamba_hidden_act": "gelu"},
        {"n_groups": 7},
        {"conv_kernel": 1},
        {"sliding_window": 512},
        {"time_step_limit": [2, 1]},
        {"time_step_limit": [0, "inf"]},
    ],
    ids=str,
)
def test_a_wrong_config_is_refused_by_its_key(changes):
    with pytest.raises(KodkodError, match=f"sets '{next(iter(changes))}'"):
        read_architecture(NANO | changes, "nano")


def test_the_bench_can_take_a_nemotrons_first_blocks():
    shortened = first_layers(Checkpoint.of_headers(Path("nano"), NANO, []), 4)
    assert read_architecture(shortened.config, "nano").blocks == read_architecture(NANO, "nano").blocks[:4]


@wide
@pytest.mark.parametrize("prefix", ["model", "language_model.backbone"])
def test_nemotrons_other_names_are_found(tmp_path, prefix):
    folder = families.build(tmp_path, "nemotron-h")
    expected, wrapper = families.expected_logits(folder, PROMPT), prefix.removesuffix("backbone") * ("." in prefix)
    rewrite(folder, lambda x: {k.replace("backbone", prefix).replace("lm_head", f"{wrapper}lm_head"): x[k] for k in x})
    if wrapper:
        text = json.loads((folder / "config.json").read_text())
        config = {"architectures": ["NemotronH_Nano_Omni_Reasoning_V3"], "llm_config": text}
        (folder / "config.json").write_text(json.dumps(config))
    assert_close(logits(load(folder), PROMPT), expected, "nemotron-h")


@slow
@pytest.mark.parametrize("name", ["nemotron-h", "qwen3-next"])
@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_more_ranks_than_key_heads(tmp_path, name, format):
    folder = families.quantized(
        tmp_path, name, format, **{"shared_expert_intermediate_size": 128} if "qwen" in name else {}
    )
    got = Ranks(folder, (1, 1, 1), context=Context(128, 128)).run(lambda share: logits(share, PROMPT))
    assert_close(got, families.expected_logits(folder / "twin", PROMPT), name)


@wide
@pytest.mark.parametrize(
    ("name", "module", "stored"),
    [
        ("nemotron-h", "model.layers.0.mixer.in_proj", "backbone.layers.0.mixer.in_proj"),
        ("nemotron-h", "backbone.layers.2.mixer.up_proj", "backbone.layers.2.mixer.up_proj"),
        ("qwen3-next", "model.layers.0.linear_attn.in_proj_qkvz", "model.layers.0.linear_attn.in_proj_qkvz"),
    ],
)
def test_an_adapter_equals_its_merged_model(tmp_path, name, module, stored):
    folder, generator = families.build(tmp_path / "model", name), torch.Generator().manual_seed(0)
    weight = load_file(folder / "model.safetensors")[f"{stored}.weight"].clone()
    down, up = (torch.randn(size, generator=generator) / 6 for size in ((4, 128), (len(weight), 4)))
    pair = {f"base_model.model.{module}.lora_{side}.weight": x for side, x in zip("AB", (down, up), strict=True)}
    save_file(pair, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    got = logits(load(folder, max_seq_len=64, adapters=(Adapter(tmp_path, 1.0),)), PROMPT)
    rewrite(folder, lambda tensors: tensors | {f"{stored}.weight": weight + up @ down})
    assert_close(got, families.expected_logits(folder, PROMPT), name)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "segments"),
    [({"devices": ("cuda:0",), "cpu_moe_offload_layers": 1}, 1), ({"devices": ("cuda:0",), "gpu_layers": 1}, 2)],
    ids=["experts", "layers"],
)
def test_nemotron_may_be_partly_on_the_cpu(tmp_path, settings, segments):
    folder = families.build(tmp_path, "nemotron-h-latent")
    model = load(folder, kernels="tuned", max_seq_len=64, **settings)
    assert "cpu" in model.info.summary and len([each for each in model.segments if each.blocks]) == segments
    expected = families.expected_logits(folder, PROMPT[:8])
    assert_close(logits(model, PROMPT[:8], decodes=2), expected, "nemotron-h-latent", FP16_TOLERANCE)


@wide
@pytest.mark.parametrize("name", ["nemotron-h", "qwen3-next"])
def test_fused_matrices_may_be_fp8(tmp_path, name):
    folder, twin = (families.build(tmp_path / each, name) for each in ("fp8", "twin"))
    packed, rounded = {}, {}
    for key, x in load_file(twin / "model.safetensors").items():
        if "in_proj" in key:
            scale = x.abs().amax(1, keepdim=True) / 448
            packed |= {key: (x / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}
            rounded[key] = packed[key].float() * scale
    rewrite(folder, lambda tensors: tensors | packed)
    rewrite(twin, lambda tensors: tensors | rounded)
    expected = families.expected_logits(twin, PROMPT)
    assert_close(logits(load(folder), PROMPT), expected, name)
    assert_close(Ranks(folder, (1, 1), context=Context(128, 128)).run(lambda own: logits(own, PROMPT)), expected, name)


@slow
@pytest.mark.parametrize("values", [NANO, NEXT | {"num_hidden_layers": 4}], ids=["nemotron", "qwen"])
def test_a_config_alone_can_be_planned(values):
    outline = outline_at("model", values, 4)
    assert StoredModel(outline, architecture_of(outline)).bits_per_weight == pytest.approx(4, abs=0.1)


def with_head(folder, name):
    """Returns a model with an MTP head, and a model of transformers whose layers and last norm are the head's."""
    if name == "qwen3-next":
        own, prefix, last = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "model.", "model.norm"
        names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    else:
        own, prefix, last = {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}, "backbone.", "backbone.norm_f"
        names = *(f"mtp.layers.0.{part}" for part in ("enorm", "hnorm", "eh_proj")), "mtp.layers.1.final_layernorm"
    other, generator = families.build(folder / "other", name, seed=1, **own), torch.Generator().manual_seed(1)
    stored = load_file(other / "model.safetensors")
    head = {key.replace(prefix, "mtp.", 1): x for key, x in stored.items() if ".layers." in key}
    entry = *(1 + 0.4 * torch.randn(2, 128, generator=generator)), torch.randn(128, 256, generator=generator) / 16
    head |= {f"{key}.weight": x.clone() for key, x in zip(names, (*entry, stored[f"{last}.weight"]), strict=True)}
    tiny.edit_tensors(folder := families.build(folder / "model", name), head)
    if name != "qwen3-next":
        tiny.edit_config(folder, num_nextn_predict_layers=1)
    return folder, families._loaded(other).model, entry


@wide
@pytest.mark.parametrize("name", ["nemotron-h-latent", "qwen3-next"])
@torch.no_grad()
def test_each_guess_has_the_logits_of_transformers_modules(tmp_path, monkeypatch, name):
    folder, head, (*weights, fusion) = with_head(tmp_path, name)
    guesses, got = drafts.guessed(folder, "auto", monkeypatch)
    model = families._loaded(folder)
    norms = [copy.deepcopy(head.norm if name == "qwen3-next" else head.norm_f) for _ in weights]
    for norm, weight in zip(norms, weights, strict=True):
        norm.weight.copy_(weight)
    states = model.model(torch.tensor([drafts.TOKENS[:-1]])).last_hidden_state
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    for count in range(len(guesses)):
        embedded = model.get_input_embeddings()(torch.tensor([[*drafts.TOKENS, *guesses[:count]]]))
        fused = torch.cat([norms[0](embedded), norms[1](states)], -1) @ fusion.T
        states = torch.cat([states, head(inputs_embeds=fused, use_cache=False).last_hidden_state[:, -1:]], 1)
    offered = got.isfinite()
    assert relative_error(got[offered], model.lm_head(states[0, -len(guesses) :])[offered]) < 2e-3
