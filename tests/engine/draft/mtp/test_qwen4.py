"""Qwen4's MTP head under its published names, against transformers' layer for such heads."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.protocol.types import Drafting
from kodkod.quantize.exl2.fast import convert_fast
from tests import families, tiny
from tests.engine.draft.mtp.test_logits import TOKENS, guessed
from tests.engine.scripted import run
from tests.kernels.device import DEVICE
from tests.models.test_family_serving import request, start, stepped_down
from tests.vectors import relative_error

_PARTS = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
}


def head_tensors(stored, hidden):
    """A head whose block and mixer are those of a stored model."""
    generator, stem = torch.Generator().manual_seed(1), "model.language_model."
    head = {key.replace(f"{stem}layers.1.", "mtp.layers.0."): x for key, x in stored.items() if ".layers.1." in key}
    head |= {key.replace(stem, "mtp."): x for key, x in stored.items() if "hyper_connection_mixer" in key}
    for name, shape in zip(_PARTS, [(hidden,), (4 * hidden,), *[(hidden, hidden)] * 2], strict=True):
        head[f"mtp.{name}.weight"] = torch.randn(shape, generator=generator) * (0.4 if "norm" in name else hidden**-0.5)
    return head


def with_head(root):
    other, folder = (
        families.build(root / name, "qwen4-exp", seed=seed) for seed, name in enumerate(("other", "model"))
    )
    tiny.edit_tensors(folder, head_tensors(load_file(other / "model.safetensors"), 128))
    return folder


@torch.no_grad()
def expected_logits(folder, guesses):
    from transformers.modeling_layers import MtpLayerHC

    model, stored, seen = families._loaded(folder), load_file(folder / "model.safetensors"), {}
    text, other = model.model.language_model, families._loaded(folder.parent / "other").model.language_model
    mixer = text.hyper_connection_mixer
    head = MtpLayerHC(text.config, type(text.layers[1]), type(mixer.hc_norm), type(mixer), 1)
    head.mtp_block, head.hyper_connection_mixer = other.layers[1], other.hyper_connection_mixer
    for ours, theirs in _PARTS.items():
        getattr(head, theirs).weight.copy_(stored[f"mtp.{ours}.weight"])
    for each in (mixer, head.hyper_connection_mixer):
        each.register_forward_pre_hook(lambda _, inputs: seen.update(streams=inputs[0]))
    text.layers[1].register_forward_pre_hook(lambda _, inputs, named: seen.update(named), with_kwargs=True)
    text(torch.tensor([TOKENS[:-1]]), use_cache=False)
    states, rows = torch.cat([torch.zeros_like(seen["streams"][:, :1]), seen["streams"]], 1), []
    for count in range(len(guesses)):
        text(tokens := torch.tensor([[*TOKENS, *guesses[:count]]]), use_cache=False)  # for its rope and its mask
        rows.append(
            head(text.embed_tokens(tokens), states, seen["position_embeddings"], seen["attention_mask"], None, None)[
                0, -1
            ]
        )
        states = torch.cat([states, seen["streams"][:, -1:]], 1)
    return model.lm_head(torch.stack(rows))


@pytest.mark.parametrize(
    ("kernels", "converted", "tolerance"),
    [
        pytest.param("reference", False, 2e-3, marks=pytest.mark.wide),  # the cache is FP16
        pytest.param("auto", False, 2e-3, marks=pytest.mark.slow),
        pytest.param("reference", True, 0.35, marks=pytest.mark.slow),
        pytest.param("portable", False, 2e-2, marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def test_each_guess_has_transformers_logits(tmp_path, monkeypatch, kernels, converted, tolerance):
    source = folder = with_head(tmp_path)
    if converted:  # which leaves the head with 4 bits
        convert_fast(source, folder := tmp_path / "out", 8, 8)
    guesses, got = guessed(folder, kernels, monkeypatch, str(DEVICE) if kernels == "portable" else "cpu")
    offered = got.isfinite()
    assert relative_error(got[offered], expected_logits(source, guesses)[offered]) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param(str(DEVICE), marks=pytest.mark.gpu)])
def test_its_drafts_change_no_reply(tmp_path, caplog, device):
    folder, asked = with_head(tmp_path), request(0, TOKENS[:58], 9)
    sizes = {"devices": (device,), "max_seq_len": 128, "chunk_size": 64, "max_batch_size": 1}
    drafts = Drafting(tokens=3, dynamic=False, head="required"), None
    (drafted,), (plain,) = (run(start(folder, draft=draft, **sizes), asked) for draft in drafts)
    assert drafted.tokens == plain.tokens and sum(drafted.end.drafts) and not stepped_down(caplog)
