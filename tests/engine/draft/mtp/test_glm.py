"""GLM-4.5's MTP head under its published names, against transformers' own reader of such heads."""

import pytest
import torch
from safetensors.torch import load_file

from kodkod.quantize.exl2.fast import convert_fast
from tests import families, tiny
from tests.engine.draft.mtp.test_logits import TOKENS, guessed
from tests.kernels.device import DEVICE
from tests.vectors import relative_error

HEAD = "model.layers.2."


def with_head(folder, name="glm4-moe"):
    """A model of two layers, whose head is the last layer of another such."""
    other, generator = families.build(folder / "other", name, seed=1), torch.Generator().manual_seed(1)
    stored = load_file(other / "model.safetensors")
    head = {key.replace("model.layers.1.", HEAD): x for key, x in stored.items() if ".layers.1." in key}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{HEAD}{norm}.weight"] = 1 + 0.4 * torch.randn(128, generator=generator)
    head[f"{HEAD}eh_proj.weight"] = torch.randn(128, 256, generator=generator) / 16
    tiny.edit_tensors(folder := families.build(folder / "model", name), head)
    return folder


@torch.no_grad()
def expected_logits(folder, guesses):
    from transformers.modeling_layers import MtpModel

    model = families._loaded(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # it knows only the published depths
    head = MtpModel.from_pretrained(model).eval()
    states = model.model(torch.tensor([TOKENS[:-1]])).last_hidden_state
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    for count in range(len(guesses)):
        tokens = torch.tensor([[*TOKENS, *guesses[:count]]])
        own = head.forward_layer(0, states, torch.arange(tokens.shape[1])[None], None, input_ids=tokens)
        states = torch.cat([states, own[:, -1:]], 1)
    return model.lm_head(states[0, -len(guesses) :])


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
