"""A quantized cache that is fitted at load, against transformers' float32 model."""

import difflib

import pytest
import torch
from safetensors.torch import load_file

from kodkod.engine.core import Engine
from kodkod.engine.loading.calibration_text import SAMPLE_TOKENS, sample_tokens
from kodkod.engine.loading.loader import LoadedModel
from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.protocol.types import Adapter, CacheMode, LoadOptions, Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.cases import slow_but
from tests.engine.forward import load, logits
from tests.engine.lora.adapters import dequantized, random_adapter
from tests.engine.parallel.test_ranks import alone, assert_same, busy_batch, loaded, options_for
from tests.engine.parallel.threads import Ranks
from tests.engine.scripted import GREEDY, run
from tests.engine.test_graphs import decode_logits

Q4 = CacheMode(4, 4)
PAIRS = {"slow": range(28, 32), "middle": range(14, 18), "fast": range(4), "all": range(32)}


def qwen(folder, pairs, query_bias=0.0, **overrides):
    """Qwen2 with key biases of about 40 in these rotary pairs of its heads of 64, where the others have 0.5."""
    sizes = {"hidden_size": 256, "max_position_embeddings": 32768, "rope_theta": 1e6}
    tiny.dense(folder, "qwen2", **sizes | overrides)
    generator, changes = torch.Generator().manual_seed(1), {}
    for name, bias in sorted(load_file(folder / "model.safetensors").items()):
        if size := {"k_proj.bias": 40, "q_proj.bias": query_bias}.get(name[-11:]):
            changes[name] = bias.clone()
            chosen = changes[name].view(-1, 32)[:, pairs.start : pairs.stop]
            chosen.normal_(0, size, generator=generator)
    tiny.edit_tensors(folder, changes)
    return folder


def text(length):
    return torch.randint(3, tiny.VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.inference_mode()
def divergences(folder, tokens, *models):
    """Each model's KL divergence from transformers, as a mean over the last 256 tokens."""
    expected = dequantized(folder)(torch.tensor([tokens]), logits_to_keep=256).logits[0].log_softmax(-1)
    got = (logits(model, tokens, chunk=512)[-256:].log_softmax(-1) for model in models)
    return [float((expected.exp() * (expected - each)).sum(-1).mean()) for each in got]


def unfitted(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedModel, "calibrate_cache", lambda *_: None)
        return load(folder, **options)


def fits(model):
    return [block.attention.cache.calibration for segment in model.segments for block in segment.blocks]


@pytest.mark.parametrize("length", [256, pytest.param(16384, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pairs", slow_but(PAIRS, "slow", "all"))
def test_huge_key_biases_ruin_4_bit_keys_unless_they_are_fitted(tmp_path, caplog, record_property, pairs, length):
    folder = qwen(tmp_path, PAIRS[pairs])
    models = [
        unfitted(folder, cache_mode=Q4, max_seq_len=length),
        *(load(folder, cache_mode=mode, max_seq_len=length) for mode in (Q4, CacheMode(8, 4))),
    ]
    before, after, finer_keys = divergences(folder, text(length), *models)
    record_property("kl", (before, after, finer_keys))
    assert after < 2 * finer_keys
    mild = (pairs, length) == ("slow", 16384)  # this one does not collapse: 8-bit keys gain only five times
    assert before > (4 if mild else 8) * after
    assert not caplog.records


@pytest.mark.parametrize(("query_bias", "advice"), [(10, "6,4"), (40, "8,4"), (400, "FP16")])
def test_keys_that_no_fit_can_save_get_a_warning_whose_advice_ends_it(tmp_path, caplog, query_bias, advice):
    folder = qwen(tmp_path, PAIRS["all"], query_bias, num_hidden_layers=1)
    for mode in (Q4, CacheMode.parse(advice)):
        load(folder, cache_mode=mode, max_seq_len=64)
    (message,) = caplog.messages
    assert message.startswith("4-bit keys are coarse") and "layer 0" in message and message.endswith(f"to {advice}.")


@pytest.mark.parametrize(("family", "overrides"), [("qwen3", {}), ("mistral", {"sliding_window": 20})])
def test_the_centres_are_the_means_of_transformers_keys(tmp_path, family, overrides):
    folder = tiny.dense(tmp_path, family, **overrides)
    reference, seen = dequantized(folder), []
    attention = reference.model.layers[1].self_attn
    getattr(attention, "k_norm", attention.k_proj).register_forward_hook(lambda *call: seen.append(call[2]))
    with torch.inference_mode():
        reference(torch.tensor([sample_tokens(folder, tiny.VOCAB_SIZE)]))
    keys, fit = seen[0].view(SAMPLE_TOKENS, 2, -1), fits(load(folder, cache_mode=Q4))[1]
    centred = fit.key_mean != 0
    assert centred.sum(1).tolist() == [14, 14]
    torch.testing.assert_close(fit.key_mean[centred], keys[1:].mean(0)[centred], atol=1e-4, rtol=0)
    torch.testing.assert_close(fit.first, keys[0], atol=1e-4, rtol=0)


def test_no_setting_split_or_adapter_changes_the_fit(tmp_path):
    folder = qwen(tmp_path / "model", PAIRS["all"])
    expected = fits(load(folder, cache_mode=Q4, max_seq_len=512))
    for options in (
        {"chunk_size": 1, "max_batch_size": 1, "cache_mode": CacheMode(6, 3)},
        {"devices": ("cpu", "cpu")},
        {"adapters": (Adapter(random_adapter(tmp_path / "adapter", folder)),)},
    ):
        got = fits(load(folder, **{"cache_mode": Q4, "max_seq_len": 64} | options))
        torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_ranks_that_share_a_kv_head_fit_it_as_one_device_does(tmp_path):
    folder = qwen(tmp_path, PAIRS["all"], num_key_value_heads=1)
    expected = fits(load(folder, cache_mode=Q4, max_seq_len=64))
    for model in Ranks(folder, (1, 3), cache_mode=Q4).models:
        torch.testing.assert_close(fits(model), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_real_ranks_answer_as_one_device_does(tmp_path):
    options = options_for(qwen(tmp_path, PAIRS["slow"], num_key_value_heads=1), (1, 1), cache_mode=Q4)
    with loaded(options) as base:
        assert_same(busy_batch(Engine(base.model, Tokenizer(tmp_path), options)), alone(options), 0.05)


def test_a_graph_replays_a_fitted_cache(tmp_path):
    model = load(qwen(tmp_path, PAIRS["all"]), cache_mode=Q4, max_seq_len=512)
    torch.testing.assert_close(decode_logits(model, True), decode_logits(model, False))


def test_the_sample_leaves_nothing_in_the_cache_and_requests_leave_nothing_in_the_fit(tmp_path):
    folder = tiny.dense(tmp_path)
    model = load(folder, cache_mode=Q4)
    assert not any(block.attention.cache._keys.any() for block in model.segments[0].blocks)
    before = [[x.clone() for x in fit] for fit in fits(model)]
    engine = Engine(model, Tokenizer(folder), LoadOptions(folder))
    (reply,) = run(engine, Request(0, tuple(sample_tokens(folder, tiny.VOCAB_SIZE)), 2, GREEDY))
    assert reply.end.cached_tokens == 0
    torch.testing.assert_close(list(map(list, fits(model))), before, atol=0, rtol=0)


def test_a_damaged_tokenizer_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    (tiny.dense(tmp_path) / "tokenizer.json").write_text("{")
    monkeypatch.setattr("kodkod.engine.loading.loader.load_segments", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(KodkodError, match="cannot be read as a tokenizer"):
        load(tmp_path, cache_mode=Q4)


@pytest.mark.slow
def test_the_fit_takes_a_third_off_a_real_models_loss(caplog):
    folder = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokens = Tokenizer(folder).encode(difflib.SequenceMatcher.__doc__)[:256]
    before, after = divergences(folder, tokens, *(f(folder, cache_mode=Q4, max_seq_len=256) for f in (unfitted, load)))
    assert after < min(0.021, before / 1.5)
    assert "coarse" not in caplog.text
