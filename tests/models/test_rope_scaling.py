"""LongRoPE's two sets of frequencies, and the settings that stretch positions, against transformers."""

import shutil
from dataclasses import replace

import pytest
import torch

from kodkod.engine.core import Engine
from kodkod.errors import KodkodError
from kodkod.protocol.types import CacheMode, Drafting, Request
from tests import families, tiny
from tests.cases import slow_but
from tests.engine.draft.scripts import TOKENIZER, totals
from tests.engine.draft.test_models import loaded, options_for
from tests.engine.forward import load, logits
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import DEVICE, wide
from tests.models.test_family_serving import TOKENS, TOLERANCE

ORIGINAL = 80


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return families.build(tmp_path_factory.mktemp("phi"), "phi4-mini", original_max_position_embeddings=ORIGINAL)


def ask(key, length, count):
    return Request(key, tuple(TOKENS[:length]), count, GREEDY, ignore_eos=True, logprobs=0)


def errors(folder, request, reply):
    """Of each token's logprob. transformers chooses its factors by the length of what it is given."""
    tokens, first = [*request.prompt, *reply.tokens], len(request.prompt)
    assert len(reply.tokens) == request.max_tokens
    short, long = (families.expected_logits(folder, part).log_softmax(-1) for part in (tokens[:ORIGINAL], tokens))
    wanted = [(short if at <= ORIGINAL else long)[at - 1, tokens[at]] for at in range(first, len(tokens))]
    return (torch.tensor([entry.logprob for entry in reply.logprobs]) - torch.stack(wanted)).abs()


WAYS = {
    "graphs": ({}, {"graphs": True, "overlap": True}),
    "cpu kernels, 8-bit cache": ({"kernels": "auto", "cache_mode": CacheMode(8, 8)}, {}),
    "cpu kernels": ({"kernels": "auto"}, {}),
    "draft model": ({}, {}),
    "two segments": ({"devices": ("cpu", "cpu")}, {"graphs": True}),
    "ranks": ({"devices": ("cpu", "cpu"), "tensor_parallel": True}, {"graphs": True, "overlap": True}),
    "triton": ({"kernels": "portable", "devices": (str(DEVICE),), "cache_mode": CacheMode(8, 8)}, {}),
}


@pytest.mark.parametrize(
    "way",
    [
        *slow_but([way for way in WAYS if way != "triton"], "graphs", "cpu kernels, 8-bit cache", "draft model"),
        wide("triton"),
    ],
)
def test_longrope_takes_its_long_factors_once_a_sequence_outgrows_the_original_length(phi, way):
    settings, how = WAYS[way]
    options = options_for(phi, Drafting(phi, 3, dynamic=False) if way == "draft model" else None, **settings)
    options = replace(options, max_batch_size=4)
    requests = [ask(0, 10, 4), ask(1, ORIGINAL - 4, 9), ask(2, ORIGINAL + 1, 4), ask(3, ORIGINAL, 2)]
    later = [ask(4, 70, 2), ask(5, 100, 2)]  # their first pages have the same tokens
    with loaded(options) as (base, draft):
        engine = Engine(base.ready(), TOKENIZER, options, draft=draft, **how)
        replies = run(engine, *requests) + run(engine, *later)
    for request, reply in zip(requests + later, replies, strict=True):
        assert errors(phi, request, reply).max() < (0.15 if "cache_mode" in settings else TOLERANCE)
    assert [reply.end.cached_tokens for reply in replies[-2:]] == [64, 64]
    assert draft is None or totals(replies)[0] > 0


def test_a_short_prompt_is_scored_with_the_short_factors(phi):
    options = options_for(phi)
    with loaded(options) as (base, _):
        (reply,) = run(Engine(base.model, TOKENIZER, options), replace(ask(0, 60, 0), score_prompt=True))
    wanted = families.expected_logits(phi, TOKENS[:60]).log_softmax(-1)[range(59), TOKENS[1:60]]
    assert [entry.logprob for entry in reply.scored] == pytest.approx(wanted.tolist(), abs=TOLERANCE)


def base(theta, alpha, head_dim=32):
    return theta * alpha ** (head_dim / (head_dim - 2))


LINEAR, PLAIN = {"rope_type": "linear", "rope_theta": 1e4}, {"rope_type": "default", "rope_theta": 1e4}
YARN = PLAIN | {"rope_type": "yarn", "original_max_position_embeddings": 64}

# The settings, the model's own rope, and the rope with which transformers does what is meant. The model has 64 tokens.
STRETCHES = {
    "scale": ({"rope_scale": 4}, PLAIN, LINEAR | {"factor": 4.0}),
    "scale replaces a linear factor": ({"rope_scale": 4}, LINEAR | {"factor": 2.0}, LINEAR | {"factor": 4.0}),
    "alpha": ({"rope_alpha": 3}, PLAIN, PLAIN | {"rope_theta": base(1e4, 3)}),
    "alpha for twice the length": ({"rope_alpha": "auto"}, PLAIN, PLAIN | {"rope_theta": base(1e4, 2.62978)}),
    "both": ({"rope_scale": 2, "rope_alpha": 3}, PLAIN, LINEAR | {"factor": 2.0, "rope_theta": base(1e4, 3)}),
    "yarn": ({"rope_yarn": 4}, PLAIN, YARN | {"factor": 4.0}),
    "yarn replaces its factor": ({"rope_yarn": 4}, YARN | {"factor": 2.0}, YARN | {"factor": 4.0}),
}


def twins(tmp_path, own, meant, family="llama"):
    folder = families.build(tmp_path / "own", family, rope_parameters=own, max_position_embeddings=64)
    tiny.edit_config(twin := shutil.copytree(folder, tmp_path / "twin"), rope_parameters=meant)
    return folder, twin


@pytest.mark.parametrize(("settings", "own", "meant"), STRETCHES.values(), ids=STRETCHES)
def test_rope_settings_stretch_positions(tmp_path, caplog, settings, own, meant):
    folder, twin = twins(tmp_path, own, meant)
    got = logits(load(folder, max_seq_len=128, **settings), TOKENS[:100], chunk=100, decodes=1)
    torch.testing.assert_close(got, families.expected_logits(twin, TOKENS[:100]), atol=TOLERANCE, rtol=0)
    assert "was made for" not in caplog.text


def test_gemmas_windows_keep_their_positions(tmp_path):
    own = {"sliding_attention": PLAIN, "full_attention": LINEAR | {"factor": 8.0}}
    folder, twin = twins(tmp_path, own, own | {"full_attention": LINEAR | {"factor": 2.0}}, "gemma3")
    got = logits(load(folder, max_seq_len=128, rope_scale=2, rope_alpha="auto"), TOKENS[:60], chunk=60, decodes=1)
    torch.testing.assert_close(got, families.expected_logits(twin, TOKENS[:60]), atol=TOLERANCE, rtol=0)


def test_a_draft_model_has_rope_settings_of_its_own(tmp_path):
    folder, twin = twins(tmp_path, *STRETCHES["alpha for twice the length"][1:])
    options = options_for(twin, Drafting(folder, 3, dynamic=False, rope_alpha="auto"), max_seq_len=128)
    with loaded(options) as (base, draft):
        accepted, rejected = totals(run(Engine(base.model, TOKENIZER, options, draft=draft), ask(0, 100, 9)))
    assert accepted > 0 == rejected


@pytest.mark.slow
def test_every_rank_takes_the_rope_settings(tmp_path):
    folder, twin = twins(tmp_path, PLAIN, LINEAR | {"factor": 2.0, "rope_theta": base(1e4, 2.62978)})
    options = options_for(folder, devices=("cpu", "cpu"), tensor_parallel=True, rope_scale=2, rope_alpha="auto")
    with loaded(options) as (shared, _):
        (reply,) = run(Engine(shared.model, TOKENIZER, options), request := ask(0, 100, 4))
    assert errors(twin, request, reply).max() < TOLERANCE


@pytest.mark.parametrize("settings", [{"rope_yarn": 2}, {"rope_scale": 0}, {"rope_alpha": float("nan")}])
def test_a_rope_setting_that_cannot_apply_stops_the_load(phi, settings):
    with pytest.raises(KodkodError, match=next(iter(settings))):
        load(phi, **settings)
