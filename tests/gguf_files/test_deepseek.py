"""The GGUFs of the families with latent attention, as llama.cpp's converter wrote them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.errors import KodkodError
from kodkod.protocol.types import Drafting
from tests import families, tiny
from tests.engine.forward import load, logits
from tests.gguf_files.editing import in_q8, rewrite, tensors_of
from tests.gguf_files.samples import TOKENS, Sample, check, coarse, unpacked
from tests.tiny import ABSENT

_SMALL = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "moe_intermediate_size": 32}
_SMALL |= {"n_routed_experts": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
_YARN = families._ORIGINAL | families._SHARPENED | {"rope_type": "yarn", "factor": 16.0}
_HEAD = "model.layers.2."


def _add_mtp(folder):
    """An MTP head under its published names, made of the last layer's tensors in reverse."""
    stored, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(3)
    head = {key.replace("model.layers.1.", _HEAD): x.flip(0) for key, x in stored.items() if ".layers.1." in key}
    head |= {
        f"{_HEAD}{name}.weight": torch.rand(64, generator=generator) for name in ("enorm", "hnorm", "shared_head.norm")
    }
    tiny.edit_tensors(folder, head | {f"{_HEAD}eh_proj.weight": coarse(torch.randn(64, 128, generator=generator) / 11)})
    tiny.edit_config(folder, num_nextn_predict_layers=1)


def _stack_experts(folder):
    """As Mistral Small 4 is published."""
    from tests.models.test_family_loading import rewrite as rewrite_tensors
    from tests.models.test_latent import stacked

    rewrite_tensors(folder, stacked)


SAMPLES = {
    "deepseek-v3": Sample(
        "deepseek-v3",
        _SMALL
        | {"q_lora_rank": None, "rope_interleave": True, "attention_bias": False, "n_group": 2, "topk_group": 1}
        | {"scoring_func": "sigmoid", "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "glm4-moe-lite": Sample("glm4-moe-lite", _SMALL, (), _add_mtp),
    "mistral4": Sample(
        "mistral4",
        _SMALL | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}},
        (),
        _stack_experts,
    ),
}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SAMPLES)
def test_logits_match_transformers(tmp_path, name):
    check(name, unpacked(name, tmp_path))


def test_the_mtp_head_is_found(tmp_path):
    path = unpacked("glm4-moe-lite", tmp_path)
    checkpoint = Checkpoint(path)
    own, last = (checkpoint.read(f"model.layers.{layer}.self_attn.kv_b_proj.weight") for layer in (2, 1))
    assert torch.equal(own, last.flip(0))
    assert load(path, draft=Drafting(head="required")).info.mtp


def test_the_latents_projection_may_be_quantized(tmp_path):
    path = unpacked("glm4-moe-lite", tmp_path)
    packed, plain = ({key: x for key, x in each.items() if "_k_b." in key or "_v_b." in key} for each in in_q8(path))
    assert len(packed) == 6
    files = (rewrite(path, tmp_path / name / "x.gguf", tensors=each) for name, each in (("a", packed), ("b", plain)))
    assert torch.equal(*(logits(load(file), TOKENS) for file in files))


def test_an_early_file_has_that_projection_whole(tmp_path):
    path = unpacked("deepseek-v3", tmp_path)
    stored, tensors = tensors_of(path), {}
    for block in ("blk.0.attn_", "blk.1.attn_"):
        keys, values = (stored[f"{block}{part}.weight"][0] for part in ("k_b", "v_b"))
        whole = np.concatenate([keys.transpose(0, 2, 1), values], 1).reshape(-1, 64)
        tensors |= {f"{block}kv_b.weight": whole, f"{block}k_b.weight": ABSENT, f"{block}v_b.weight": ABSENT}
    sizes = {"key_length": 64, "value_length": 32, "key_length_mla": ABSENT, "value_length_mla": ABSENT}
    keys = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    check("deepseek-v3", rewrite(path, tmp_path / "early" / "x.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"deepseek2.expert_gating_func": 1}, {}, "expert_gating_func"),
        ({"deepseek2.expert_gating_func": ABSENT}, {"blk.1.exp_probs_b.bias": ABSENT}, "without a choice bias"),
        ({}, {"blk.1.attn_k_b.weight": np.zeros((2, 32, 64), np.float16)}, r"attn_k_b.*\[2, 64, 32\]"),
    ],
)
def test_other_mathematics_is_refused(tmp_path, keys, tensors, message):
    with pytest.raises(KodkodError, match=message):
        load(rewrite(unpacked("deepseek-v3", tmp_path), tmp_path / "other" / "x.gguf", keys, tensors))
