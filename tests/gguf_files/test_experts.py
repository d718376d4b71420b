"""gpt-oss, GLM-4.5, Solar Open and dots.llm1 as llama.cpp's converter wrote them."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.protocol.types import Drafting
from tests import tiny
from tests.engine.forward import load, logits
from tests.gguf_files.editing import in_q8, rewrite
from tests.gguf_files.samples import TOKENS, Sample, check, coarse, unpacked
from tests.kernels.device import DEVICE
from tests.models.test_family_serving import assert_near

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


def _in_mxfp4(folder):
    """Packs the experts as OpenAI does. Their values are small multiples of a power of two, so nothing is lost."""
    packed, levels = {}, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key, x in load_file(folder / "model.safetensors").items():
        if key.endswith("_proj"):
            blocks = x.mT.unflatten(2, (-1, 32))
            exponents = (blocks.abs().amax(3, keepdim=True) / 4).log2().ceil()
            codes = torch.bucketize((blocks.abs() / 2**exponents).contiguous(), levels) + 8 * (blocks < 0)
            packed[key], packed[f"{key}_blocks"] = tiny.ABSENT, (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            packed[f"{key}_scales"] = (exponents[..., 0] + 127).byte().contiguous()
    tiny.edit_tensors(folder, {key: x if x is tiny.ABSENT else x.contiguous() for key, x in packed.items()})
    tiny.edit_config(folder, quantization_config={"quant_method": "mxfp4"})


_GPT_OSS = {"head_dim": 16, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
SAMPLES = {
    "gpt-oss": Sample("gpt-oss", _GPT_OSS | {"intermediate_size": 32}),
    "gpt-oss-mxfp4": Sample("gpt-oss", _GPT_OSS | {"intermediate_size": 96, "num_local_experts": 3}, (), _in_mxfp4),
    "glm4-moe": Sample("glm4-moe", _GROUPED, (), _add_mtp),
    "solar-open": Sample("glm4-moe-solar", _GROUPED, (), _as_solar_is_published),
    "dots1": Sample("glm4-moe-dots1", _GROUPED | {"sliding_window": None}),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_logits_match_transformers(tmp_path, name):
    check(name, unpacked(name, tmp_path))


@pytest.mark.parametrize(
    "kernels",
    [pytest.param("auto", marks=pytest.mark.wide), pytest.param("tuned", marks=[pytest.mark.slow, pytest.mark.gpu])],
)
def test_gpt_oss_as_it_is_published(tmp_path, caplog, kernels):
    """Its experts are in MXFP4, and its other matrices in Q8_0."""
    source = unpacked("gpt-oss-mxfp4", tmp_path / "source")
    path = rewrite(source, tmp_path / "gpt-oss.gguf", tensors=in_q8(source)[0])
    model = load(path, kernels=kernels, devices=(str(DEVICE) if kernels == "tuned" else "cpu",), max_seq_len=128)
    assert "MXFP4" in model.info.summary and not caplog.records
    assert_near(logits(model, TOKENS), logits(load(source), TOKENS), "gpt-oss")


@pytest.mark.wide
def test_glms_mtp_head_is_found(tmp_path):
    model = load(unpacked("glm4-moe", tmp_path), draft=Drafting(tokens=2, head="required"))
    mtp = model.segments[-1].mtp
    assert [norm.weights.gain for norm in (mtp.embedding_norm, mtp.state_norm, mtp.norm)] == [2, 3, 4]
