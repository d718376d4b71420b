"""Qwen3.8-Flash-Next as llama.cpp's converter writes it."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.errors import KodkodError
from kodkod.protocol.types import Drafting
from tests import families, tiny
from tests.engine.draft.mtp.test_qwen4 import head_tensors
from tests.engine.forward import load, logits
from tests.gguf_files.editing import in_q8, rewrite
from tests.gguf_files.samples import SMALL, TOKENS, Sample, check, coarse, unpacked

NAME, TRUNK, HEAD = "qwen4-exp", "qwen4-exp-trunk", "mtp-qwen4-exp-trunk"
_SIZES = {
    "ple_embed_dim": 128,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "indexer_head_dim": 16,
}
_APART = _SIZES | {"indexer_compress_ratio": 2, "num_experts": 3, "ple_layer_ids": []}


def _head(stored):
    return {key: coarse(x.flip(0)) for key, x in head_tensors(stored, 64).items()}


def _as_published(folder):
    tiny.edit_tensors(folder, _head(load_file(folder / "model.safetensors")))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_config(
        folder, text_config=text | {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
    )


SAMPLES = {
    NAME: Sample(NAME, _SIZES, prepare=_as_published),
    TRUNK: Sample(NAME, _APART, ("--no-mtp",), _as_published),
    HEAD: Sample(NAME, _APART, ("--mtp",), _as_published),
}
pytestmark = pytest.mark.wide


def test_logits_match_transformers(tmp_path):
    check(NAME, unpacked(NAME, tmp_path))


def test_the_mtp_head_has_the_tensors_of_its_source(tmp_path):
    stored = load_file(families.build(tmp_path / "source", NAME, **SMALL | _SIZES) / "model.safetensors")
    expected, path = _head({key: coarse(x) for key, x in stored.items()}), unpacked(NAME, tmp_path / "gguf")
    checkpoint = Checkpoint(path)
    assert {key for key in checkpoint if key.startswith("mtp.")} == expected.keys()
    for key, tensor in expected.items():
        torch.testing.assert_close(checkpoint.read(key).float(), tensor, atol=1e-6, rtol=0)
    assert load(path, draft=Drafting(head="required")).info.mtp


@pytest.mark.parametrize(
    ("kernels", "tolerance"), [("reference", 1e-3), pytest.param("auto", 0.03, marks=pytest.mark.slow)]
)
def test_the_table_and_the_mixers_may_be_quantized(tmp_path, kernels, tolerance):
    packed, plain = in_q8(path := unpacked(NAME, tmp_path))
    assert {"per_layer_token_embd.weight", "output_hc_up.weight"} <= packed.keys()
    got, expected = (
        logits(load(rewrite(path, tmp_path / name / "x.gguf", tensors=each), kernels=kernels), TOKENS)
        for name, each in (("a", packed), ("b", plain))
    )
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance


def test_the_indexers_ratio_is_the_files_and_is_never_guessed(tmp_path):
    def with_ratios(*ratios):
        keys = {"qwen4exp.attention.compress_ratios": list(ratios)}
        return rewrite(unpacked(NAME, tmp_path), tmp_path / str(sum(ratios)) / "x.gguf", keys)

    assert Checkpoint(with_ratios(0, 2, 0)).config["indexer_compress_ratio"] == 2
    with pytest.raises(KodkodError, match=r"compress_ratios.*differs by layer"):
        Checkpoint(with_ratios(0, 2, 4))
    with pytest.raises(KodkodError, match=r"compress_ratios.*all zeros.*mtp-"):
        Checkpoint(with_ratios(0, 0, 0))


def test_a_head_in_a_file_of_its_own_drafts_and_gives_the_ratio(tmp_path):
    path = unpacked(TRUNK, tmp_path)
    with pytest.raises(KodkodError, match="all zeros"):
        Checkpoint(path)
    unpacked(HEAD, tmp_path)
    check(TRUNK, path)
    assert load(path, draft=Drafting(head="required")).info.mtp
