"""Qwen3-Next, Nemotron-H and Granite 4's hybrids as llama.cpp's converter wrote them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kodkod.protocol.types import Drafting
from tests import tiny
from tests.engine.forward import load
from tests.gguf_files.editing import rewrite, tensors_of
from tests.gguf_files.samples import Sample, check, coarse, unpacked
from tests.tiny import ABSENT

_NEMOTRON = {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "time_step_limit": [0.0, float("inf")]}
_EXPERTS = {
    "n_routed_experts": 3,
    "moe_intermediate_size": 32,
    "moe_latent_size": 32,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.5,
}
_NEXT = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
_GRANITE = {"mamba_n_heads": 2, "shared_intermediate_size": 96, "intermediate_size": 32}


def _as_first_published(folder):
    """With a pattern, and unknown to transformers, which would add the keys of experts."""
    config = json.loads((folder / "config.json").read_text())
    gone = dict.fromkeys((key for key in config if "block_type" in key or "expert" in key), ABSENT)
    tiny.edit_config(
        folder,
        **gone,
        hybrid_override_pattern="M*--M",
        num_hidden_layers=5,
        model_type="unknown",
        rms_norm_eps=config["layer_norm_epsilon"],
    )


def _add_head(folder, renames, norms, fusion):
    """A head with the tensors of the model's layers, whose own norms are all 2, 3 or 4."""
    stored = load_file(folder / "model.safetensors")
    head = {key.replace(old, new): x.clone() for old, new in renames.items() for key, x in stored.items() if old in key}
    head |= {f"{name}.weight": torch.full((64,), float(value)) for value, name in enumerate(norms, 2)}
    head[f"{fusion}.weight"] = coarse(torch.randn(64, 128, generator=torch.Generator().manual_seed(3)) / 11)
    tiny.edit_tensors(folder, head)


def _nemotron_with_head(folder):
    renames = {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.3.": "mtp.layers.1."}
    norms = "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"
    _add_head(folder, renames, norms, "mtp.layers.0.eh_proj")
    tiny.edit_config(folder, num_nextn_predict_layers=1)


def _qwen_with_head(folder):
    norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
    _add_head(folder, {"model.layers.1.": "mtp.layers.0."}, norms, "mtp.fc")


def _name_layers_as_published(folder):
    tiny.edit_config(folder, layer_types=["mamba", "attention"])


SAMPLES = {
    "qwen3-next": Sample("qwen3-next", _NEXT | {"num_experts": 3, "moe_intermediate_size": 32}, (), _qwen_with_head),
    "nemotron-h": Sample("nemotron-h", _NEMOTRON),
    "nemotron-h-first": Sample("nemotron-h", _NEMOTRON, (), _as_first_published),
    "nemotron-h-moe": Sample("nemotron-h-moe", _NEMOTRON | _EXPERTS, (), _nemotron_with_head),
    "granite4-h": Sample("granite4-h", _GRANITE, (), _name_layers_as_published),
    "granite4-h-dense": Sample(
        "granite4-h", _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0}, (), _name_layers_as_published
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_logits_match_transformers(tmp_path, name):
    check(name, unpacked(name, tmp_path))


@pytest.mark.wide
@pytest.mark.parametrize(("name", "gains"), [("nemotron-h-moe", [2, 3, 4]), ("qwen3-next", [3, 4, 5])])
def test_the_mtp_head_is_found(tmp_path, name, gains):
    mtp = load(unpacked(name, tmp_path), draft=Drafting(tokens=2, head="required")).segments[-1].mtp
    assert [norm.weights.gain for norm in (mtp.embedding_norm, mtp.state_norm, mtp.norm)] == gains


@pytest.mark.wide
def test_an_early_qwen3_next_keeps_its_matrix_interleaved(tmp_path):
    stored = tensors_of(source := unpacked("qwen3-next", tmp_path))
    qkv, gate = (stored[f"blk.0.attn_{part}.weight"][0] for part in ("qkv", "gate"))
    whole = np.concatenate([x.reshape(2, -1, 64) for x in (*np.split(qkv, [32, 64]), gate)], 1).reshape(-1, 64)
    changes = {"blk.0.attn_qkv.weight": ABSENT, "blk.0.attn_gate.weight": ABSENT, "blk.0.ssm_in.weight": whole}
    check("qwen3-next", rewrite(source, tmp_path / "early" / "model.gguf", tensors=changes))
