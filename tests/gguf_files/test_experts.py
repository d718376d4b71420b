"""gpt-oss, GLM-4.5, Solar Open and dots.llm1 as llama.cpp's converter wrote them."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.protocol.types import Drafting
from tests import tiny
from tests.engine.forward import load
from tests.gguf_files.samples import Sample, check, coarse, unpacked

_GROUPED = {"head_dim": 16, "moe_intermediate_size": 32}
_MTP = "model.layers.2."


def _add_mtp(folder):
    """A head with the last layer's tensors, whose norms are all 2, 3 or 4."""
    stored = load_file(folder / "model.safetensors")
    head = {key.replace("model.layers.1.", _MTP): x.clone() for key, x in stored.items() if ".layers.1." in key}
    for value, name in enumerate(("enorm", "hnorm", "shared_head.norm"), 2):
        head[f"{_MTP}{name}.weight"] = torch.full((64,), float(value))
    head[f"{_MTP}eh_proj.weight"] = coarse(torch.randn(64, 128, generator=torch.Generator().manual_seed(3)) / 11)
    copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
    tiny.edit_tensors(folder, head | {f"{_MTP}{k}.weight": stored[f"{name}.weight"] * 0 for k, name in copies.items()})
    tiny.edit_config(folder, num_nextn_predict_layers=1)


def _as_solar_is_published(folder):
    tiny.edit_config(folder, partial_rotary_factor=1.0, first_k_dense_replace=0, intermediate_size=64)


SAMPLES = {
    "gpt-oss": Sample("gpt-oss", {"head_dim": 16, "intermediate_size": 32, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}),
    "glm4-moe": Sample("glm4-moe", _GROUPED, (), _add_mtp),
    "solar-open": Sample("glm4-moe-solar", _GROUPED, (), _as_solar_is_published),
    "dots1": Sample("glm4-moe-dots1", _GROUPED | {"sliding_window": None}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_logits_match_transformers(tmp_path, name):
    check(name, unpacked(name, tmp_path))


@pytest.mark.wide
def test_glms_mtp_head_is_found(tmp_path):
    model = load(unpacked("glm4-moe", tmp_path), draft=Drafting(tokens=2, head="required"))
    mtp = model.segments[-1].mtp
    assert [norm.weights.gain for norm in (mtp.embedding_norm, mtp.state_norm, mtp.norm)] == [2, 3, 4]
