"""MiMo's MTP head under its published names, against the same head made of transformers' Qwen2 modules."""

import copy

import pytest
import torch

from kodkod.quantize.exl2.fast import convert_fast
from tests import families, tiny
from tests.engine.draft.mtp.test_logits import TOKENS, guessed
from tests.vectors import relative_error


def with_head(folder):
    """A model, and its head: a decoder of one layer from another such model, two norms and a matrix."""
    decoder = copy.deepcopy(
        families._loaded(families.build(folder / "other", "mimo", seed=1, num_hidden_layers=1)).model
    )
    norms = {name: copy.deepcopy(decoder.norm) for name in ("hidden", "token")}
    generator = torch.Generator().manual_seed(1)
    for norm in norms.values():
        norm.weight.data = 1 + 0.4 * torch.randn(128, generator=generator)
    fusion = torch.randn(128, 256, generator=generator) / 16
    stored = decoder.layers[0].state_dict() | {"input_proj.weight": fusion}
    stored |= {f"{name}_layernorm.weight": norm.weight.data for name, norm in (norms | {"final": decoder.norm}).items()}
    folder = families.build(folder / "model", "mimo")
    tiny.edit_tensors(folder, {f"model.mtp_layers.0.{key}": x for key, x in stored.items()})
    return folder, (decoder, norms, fusion)


@torch.no_grad()
def expected_logits(folder, head, guesses):
    model, (decoder, norms, fusion) = families._loaded(folder), head
    states = model.model(torch.tensor([TOKENS[:-1]])).last_hidden_state
    states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)
    for count in range(len(guesses)):
        embedded = norms["token"](model.model.embed_tokens(torch.tensor([[*TOKENS, *guesses[:count]]])))
        fused = torch.cat([norms["hidden"](states), embedded], -1) @ fusion.T
        states = torch.cat([states, decoder(inputs_embeds=fused).last_hidden_state[:, -1:]], 1)
    return model.lm_head(states[0, -len(guesses) :])


@pytest.mark.parametrize(
    ("converted", "tolerance"),
    [pytest.param(False, 2e-3, marks=pytest.mark.wide), pytest.param(True, 0.35, marks=pytest.mark.slow)],
)
def test_each_guess_has_the_oracles_logits(tmp_path, monkeypatch, converted, tolerance):
    source, head = with_head(tmp_path)
    if converted:  # which leaves the head with 4 bits
        convert_fast(source, tmp_path / "out", 8, 8)
    guesses, got = guessed(tmp_path / "out" if converted else source, "reference", monkeypatch, "cpu")
    offered = got.isfinite()
    assert relative_error(got[offered], expected_logits(source, head, guesses)[offered]) < tolerance
