"""What a family's layout does with quantized, fused and unknown tensors, unknown keys, and MTP heads."""

import logging

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kodkod
from kodkod.checkpoint.folder import check_folder
from kodkod.checkpoint.reader import Checkpoint
from kodkod.checkpoint.versions import has_changed, version_of
from kodkod.engine.formats.views import architecture_of
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.parallel.fingerprint import model_fingerprint
from kodkod.errors import KodkodError
from tests import families
from tests.engine.forward import load, logits
from tests.engine.parallel.threads import Ranks
from tests.gguf_files.editing import in_q8, rewrite, tensors_of
from tests.gguf_files.samples import SMALL, TOKENS, check, coarse, unpacked
from tests.gguf_files.test_families import SAMPLES, mtp_tensors
from tests.tiny import ABSENT

ONES = np.ones(64, np.float32)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["llama-fused", "phi4-mini", "mixtral", "qwen3.5-moe"])
def test_quantized_tensors_give_the_logits_of_their_values(tmp_path, name):
    source = unpacked(name, tmp_path)
    packed, values = in_q8(source)
    path, twin = (rewrite(source, tmp_path / f"{n}.gguf", tensors=x) for n, x in enumerate((packed, values)))
    assert "model.embed_tokens.gguf_q8_0" in Checkpoint(path)
    expected = logits(load(twin), TOKENS)
    torch.testing.assert_close(logits(load(path), TOKENS), expected, atol=0.05, rtol=0)
    torch.testing.assert_close(Ranks(path, (1, 1)).run(lambda x: logits(x, TOKENS)), expected, atol=0.05, rtol=0)


def test_the_merged_matrices_of_a_delta_net_may_be_apart_as_in_older_files(tmp_path):
    source = unpacked("qwen3.5", tmp_path)
    stored = tensors_of(source)
    both, small = (stored[f"blk.0.{name}.weight"][0] for name in ("attn_qkv_gate", "ssm_beta_alpha"))
    apart = {"attn_qkv": both[:-96], "attn_gate": both[-96:], "ssm_beta": small[:6], "ssm_alpha": small[6:]}
    changes = {
        f"blk.0.{name}.weight": x
        for name, x in (apart | dict.fromkeys(["attn_qkv_gate", "ssm_beta_alpha"], ABSENT)).items()
    }
    keys = {"qwen35.attention.recurrent_layers": ABSENT, "qwen35.full_attention_interval": 2}
    check("qwen3.5", rewrite(source, tmp_path / "old.gguf", keys, changes))


@pytest.mark.wide
@pytest.mark.parametrize(("name", "beside"), [("qwen3.5", "mtp-qwen3.5"), ("qwen3.5-moe", None)])
def test_an_mtp_head_has_the_tensors_of_its_source(tmp_path, name, beside):
    folder = families.build(tmp_path / "source", name, **SMALL | SAMPLES[name].overrides)
    expected = mtp_tensors({key: coarse(x) for key, x in load_file(folder / "model.safetensors").items()})
    path = unpacked(name, tmp_path / "gguf")
    if beside:
        version = version_of(path)
        assert "mtp.fc.weight" not in Checkpoint(path)
        unpacked(beside, path.parent)
        assert has_changed(version)
    checkpoint = Checkpoint(path.parent)
    assert {key for key in checkpoint if key.startswith("mtp.")} == expected.keys()
    for key, tensor in expected.items():
        torch.testing.assert_close(checkpoint.read(key).float(), tensor, atol=1e-6, rtol=0)
    assert StoredModel(checkpoint, architecture_of(checkpoint)).with_mtp(required=True).mtp is not None


@pytest.mark.wide
def test_a_quantized_head_in_a_file_of_its_own_drafts(tmp_path):
    for name in ("qwen3.5", "mtp-qwen3.5"):
        source = unpacked(name, tmp_path)
        rewrite(source, tmp_path / "q8" / source.name, tensors=in_q8(source)[0])
    texts = []
    for mode in ("disabled", "mtp"):
        with kodkod.load(
            tmp_path / "q8", devices=["cpu"], kernels="reference", max_seq_len=256, draft_mode=mode
        ) as model:
            texts.append(model.generate("Hello", max_tokens=12, temperature=0))
    assert texts[0] == texts[1]


def test_a_foreign_or_damaged_head_is_left_out_and_a_head_alone_is_refused(tmp_path, caplog):
    head, path = unpacked("mtp-qwen3.5", tmp_path), unpacked("qwen3", tmp_path)
    with pytest.raises(KodkodError, match="holds only an MTP head"):
        check_folder(head)
    with caplog.at_level(logging.WARNING):
        check("qwen3", path)
        head.write_bytes(head.read_bytes()[:-100])
        check_folder(path)
    assert "made for another model" in caplog.text and "cut short" in caplog.text


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "'llama.attention.max_alibi_bias' to 8.0"),
        ({"llama.attention.causal": False}, {}, "'llama.attention.causal' to False"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"to \[2, 1\], which differs by layer"),
        ({"llama.attention.value_length": 8}, {}, "'llama.attention.value_length' to 8"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "'llama.rope.scaling.type' to 'dynamic'"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "scales its rope twice"),
        ({"llama.pooling_type": 1}, {}, "an embedding model"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"llama.embedding_length": ABSENT}, {}, "lacks the key 'llama.embedding_length'"),
        ({"llama.block_count": 1}, {}, "the tensor 'blk.1."),
        ({"llama.attention.head_count": 2}, {}, r"'blk.0.attn_q.weight' has the shape \[64, 64\]"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "the tensor 'blk.0.attn_sinks.weight'"),
        ({}, {"blk.0.attn_norm.bias": ONES}, "the tensor 'blk.0.attn_norm.bias'"),
        ({}, {"blk.0.attn_v.scale": ONES[:1]}, "'blk.0.attn_v.scale' for plain weights"),
        ({}, {"blk.0.attn_qkv.weight": np.ones((128, 64), np.float32)}, "as another of its tensors does"),
    ],
)
def test_other_mathematics_is_refused_by_name(tmp_path, keys, tensors, message):
    with pytest.raises(KodkodError, match=message):
        check_folder(rewrite(unpacked("llama", tmp_path), tmp_path / "changed.gguf", keys, tensors))


def test_what_cannot_change_the_text_is_accepted(tmp_path):
    keys = {"llama.expert_count": 0, "llama.attention.clamp_kqv": 0.0, "llama.vision.block_count": 27}
    blob = rewrite(unpacked("llama", tmp_path), tmp_path / "sha256-0a1b", keys, {"v.blk.0.attn_q.weight": ONES})
    check("llama", blob)


def test_the_27b_gemmas_scale_their_queries_by_the_hidden_size(tmp_path):
    sizes = {"gemma3.block_count": 62, "gemma3.embedding_length": 5376, "gemma3.attention.head_count": 32}
    source = unpacked("gemma3", tmp_path)
    assert Checkpoint(rewrite(source, tmp_path / "27b.gguf", sizes)).config["query_pre_attn_scalar"] == 168


def test_a_fingerprint_tells_bitrates_and_fine_tunes_apart_but_not_copies(tmp_path):
    source = unpacked("llama", tmp_path)
    name, q8 = "blk.1.attn_q.weight", gguf.GGMLQuantizationType.Q8_0
    packed = in_q8(source)[0]
    tuned = packed | {name: (gguf.quantize(-gguf.dequantize(*packed[name]), q8), q8)}
    paths = [rewrite(source, tmp_path / f"{n}.gguf", tensors=x) for n, x in enumerate(({}, packed, tuned))]
    prints = [model_fingerprint(Checkpoint(path)) for path in (source, *paths)]
    assert prints[0] == prints[1] and len(set(prints)) == 3
