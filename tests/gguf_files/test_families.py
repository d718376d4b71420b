"""Each family's GGUF, as llama.cpp's converter wrote it, against transformers on the model that it was made from."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.gguf_files.samples import Sample, check, coarse, unpacked

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e3}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "short_factor": [1.0] * 6}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_QWEN3_5 = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 32}


def mtp_tensors(stored):
    """An MTP head under its published names, made of the last layer's tensors in reverse."""
    last = "model.language_model.layers.1."
    head = {key.replace(last, "mtp.layers.0."): x.flip(0) for key, x in stored.items() if key.startswith(last)}
    generator = torch.Generator().manual_seed(3)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{name}.weight"] = 0.2 * torch.randn(64, generator=generator)
    return head | {"mtp.fc.weight": coarse(torch.randn(64, 128, generator=generator) / 11)}


def _add_mtp(folder):
    tiny.edit_tensors(folder, mtp_tensors(load_file(folder / "model.safetensors")))


def _name_attention_as_published(folder):
    tiny.edit_config(folder, layer_types=["attention"] * 2)


def _add_chatglm_keys(folder):
    """The converter reads the first GLM-4's length and epsilon only under the names of its original config."""
    config = json.loads((folder / "config.json").read_text())
    tiny.edit_config(folder, seq_length=config["max_position_embeddings"], layernorm_epsilon=config["rms_norm_eps"])


SAMPLES = {
    "llama": Sample("llama", {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 32}}),
    "llama-fused": Sample(
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": _YARN},
        ("--fuse-qkv",),
    ),
    "mixtral": Sample("mixtral", {"sliding_window": None, "num_local_experts": 3, "intermediate_size": 32}),
    "mistral3": Sample("mistral3"),
    "ministral3": Sample(
        "ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}}
    ),
    "smollm3": Sample("smollm3"),
    "granite": Sample("granite"),
    "granite4": Sample(
        "granite4", {"shared_intermediate_size": 96, "mamba_n_heads": 2}, (), _name_attention_as_published
    ),
    "gemma2": Sample("gemma2", _GEMMA),
    "gemma3": Sample(
        "gemma3",
        _GEMMA | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    ),
    "phi3": Sample("phi3"),
    "phi4-mini": Sample(
        "phi4-mini",
        {"rope_parameters": _LONGROPE | {"long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0]}, "tie_word_embeddings": True},
    ),
    "glm": Sample("glm", {"head_dim": 16}, (), _add_chatglm_keys),
    "glm4": Sample("glm4"),
    "qwen2": Sample("qwen2", {"rope_parameters": _YARN | {"attention_factor": 1.5, "beta_fast": 4.0}}),
    "qwen3": Sample("qwen3", {"head_dim": 32}),
    "qwen3-moe": Sample("qwen3-moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Sample("qwen3.5", _QWEN3_5, ("--no-mtp",)),
    "mtp-qwen3.5": Sample("qwen3.5", _QWEN3_5, ("--mtp",), _add_mtp),
    "qwen3.5-moe": Sample(
        "qwen3.5-moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32}, ("--fuse-gate-up-exps",), _add_mtp
    ),
}
MODELS = [name for name in SAMPLES if not name.startswith("mtp-")]


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(tmp_path, name):
    check(name, unpacked(name, tmp_path))
