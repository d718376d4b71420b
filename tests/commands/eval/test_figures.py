"""The figures, against transformers and against the logits of ExLlama's own routines."""

import gc
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kodkod.commands.eval import forward
from kodkod.commands.eval.evaluate import evaluate
from kodkod.commands.eval.scores import score
from kodkod.commands.eval.spool import open_spool
from kodkod.commands.eval.subject import EvalSubject
from kodkod.commands.eval.text import first_tokens, read_enough
from kodkod.engine.layers.model import Transformer
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.protocol.types import CacheMode
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.eval.oracle import PASSAGE, TEXT, agreement, divergence, logits_of, on_cpu, perplexity, token_rows
from tests.kernels.device import DEVICE, slow_if_virtual

Q4 = CacheMode(4, 4)


def disturbed(folder, **overrides):
    """`tiny.dense` with one matrix a little off, as after quantizing."""
    name = "model.layers.0.mlp.down_proj.weight"
    weight = load_file(tiny.dense(folder, **overrides) / "model.safetensors")[name]
    tiny.edit_tensors(folder, {name: (weight * 6).round() / 6})
    return folder


def kl_by_position(reference, model, ids):
    standard, subject = (EvalSubject.open(options, ids.shape[1]) for options in (reference, model))
    with open_spool(ids.numel(), standard.vocab_size) as spool:
        score(standard, ids.tolist(), record=spool)
        return score(subject, ids.tolist(), against=spool).kl


@pytest.mark.parametrize(("rows", "length"), [(3, 300), (2, 257), (40, 2)])
def test_figures_match_transformers(tmp_path, rows, length):
    reference, model = tiny.dense(tmp_path / "a"), disturbed(tmp_path / "b")
    ids = token_rows(model, rows, length)
    expected, got = logits_of(reference, ids), logits_of(model, ids)
    kl = divergence(expected, got)

    (report,) = evaluate([on_cpu(model)], TEXT, on_cpu(reference), rows=rows, length=length)
    assert report.perplexity == pytest.approx(perplexity(got, ids), rel=1e-3)
    assert report.reference_perplexity == pytest.approx(perplexity(expected, ids), rel=1e-3)
    assert report.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    assert report.kl != pytest.approx(float(divergence(got, expected).mean()), rel=2e-3)
    assert [report.kl_median, report.kl_p99] == pytest.approx([float(kl.quantile(q)) for q in (0.5, 0.99)], rel=1e-2)
    assert report.top1_agreement == pytest.approx(agreement(expected, got), abs=0.004) and report.top1_agreement < 0.95


@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_losses_match_the_reference_checkpoints(format):
    folder = tiny.VECTORS / format / "tiny-llama"
    expected = load_file(folder / "expected.safetensors")
    ids = expected["input_ids"]
    found = score(EvalSubject.open(replace(on_cpu(folder), kernels="reference"), ids.shape[1]), ids.tolist())
    losses = -expected["logits"].double().log_softmax(-1)[:, :-1].gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(found.losses, losses, atol=0.03, rtol=0)


@pytest.mark.parametrize(("kernels", "rows", "length"), [("reference", 2, 300), slow_if_virtual("portable", 1, 6)])
def test_every_position_reads_the_quantized_cache(tmp_path, kernels, rows, length):
    folder = tiny.dense(tmp_path, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    ids, device = token_rows(folder, rows, length), "cpu" if kernels == "reference" else str(DEVICE)

    def kl(*bits):
        model = replace(on_cpu(folder), cache_mode=CacheMode(*bits), devices=(device,), kernels=kernels)
        return kl_by_position(on_cpu(folder), model, ids)

    assert kl(8, 2).min() > 1e-4
    coarse_keys = kl(2, 8)
    # A row's first token attends only to itself, whatever its key is.
    assert coarse_keys[:, 1:].median() > 30 * coarse_keys[:, 0].max()


def test_one_unquantized_reference_serves_every_cache_mode_and_is_unloaded_first(tmp_path, monkeypatch):
    folder, loads, load = tiny.dense(tmp_path), [], forward.load_checkpoint

    def count_models():
        return Counter(map(type, gc.get_objects()))[Transformer]

    def watched(checkpoint, options, progress):
        loads.append((str(options.cache_mode), count_models() - before))
        return load(checkpoint, options, progress)

    gc.collect()
    before = count_models()
    monkeypatch.setattr(forward, "load_checkpoint", watched)
    models = [on_cpu(folder, cache_mode=mode) for mode in (Q4, CacheMode())]
    coarse, plain = evaluate(models, TEXT, on_cpu(folder, cache_mode=Q4), rows=2, length=40)

    assert loads == [("FP16", 0), ("Q4", 0), ("FP16", 0)]
    assert (plain.kl, plain.top1_agreement, plain.perplexity) == (0, 1, coarse.reference_perplexity)
    assert coarse.kl > 1e-3 and coarse.perplexity != plain.perplexity


@pytest.mark.parametrize("order", [1, -1], ids=["padded model", "padded reference"])
def test_padded_vocabularies_are_compared_where_they_overlap(tmp_path, order):
    reference, model = [tiny.dense(tmp_path / "a"), tiny.dense(tmp_path / "b", vocab_size=416)][::order]
    ids = token_rows(model, 2, 30)
    expected, got = logits_of(reference, ids), logits_of(model, ids)
    (report,) = evaluate([on_cpu(model)], TEXT, on_cpu(reference), rows=2, length=30)
    assert report.perplexity == pytest.approx(perplexity(got, ids), rel=1e-3)
    assert report.kl == pytest.approx(float(divergence(expected[..., :384], got[..., :384]).mean()), rel=1e-3)


def test_bits_of_plain_weights_leave_out_biases(tmp_path):
    folder = tiny.dense(tmp_path, "qwen2", dtype=torch.bfloat16, tie_word_embeddings=True)
    (report,) = evaluate([on_cpu(folder)], TEXT, rows=1, length=2)
    assert (report.bpw, report.head_bpw, report.formats) == (16, 16, ["BF16"])
    assert report.file_bytes == (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_bits_count_every_tensor_of_a_matrix_and_only_exl3s_padding(format):
    folder = tiny.VECTORS / format / "tiny-llama"
    subject = EvalSubject.open(on_cpu(folder), 2)
    tensors = load_file(next(path for path in folder.glob("*.safetensors") if path.stem != "expected"))
    architecture, unit = subject.stored.architecture, 128 if format == "exl3" else 1

    def bits(matrices):
        prefixes = tuple(f"{matrix.name}." for matrix in matrices)
        stored = [tensor for name, tensor in tensors.items() if name.startswith(prefixes) and "bias" not in name]
        weights = sum(-(-m.in_features // unit) * -(-m.out_features // unit) * unit**2 for m in matrices)
        return 8 * sum(tensor.nbytes for tensor in stored) / weights

    assert subject.stored.bits_per_weight == bits([m for block in architecture.blocks for m in block.matrices])
    assert subject.head_bits == bits([architecture.head])


def test_the_opening_of_a_long_file_gives_the_tokens_of_the_whole(tmp_path):
    text = "é" * 7 + TEXT + "日本語" * 30_000
    (tmp_path / "text").write_bytes(text.encode("utf-8-sig"))
    expected, tokenizer = token_rows(tiny.TOKENIZER, 1, 300, text)[0].tolist(), Tokenizer(tiny.TOKENIZER)
    for count in (298, 299, 300):  # some of these cut the file inside a character
        opening = read_enough(tmp_path / "text", count)
        assert len(opening) < len(text) and first_tokens(tokenizer, opening, count) == expected[:count]


@pytest.mark.slow
def test_a_real_model_matches_transformers():
    folder = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    ids = token_rows(folder, 2, 112, PASSAGE)
    models = [on_cpu(folder, cache_mode=mode) for mode in (CacheMode(), CacheMode(8, 8), Q4)]
    plain, fine, coarse = evaluate(models, PASSAGE, on_cpu(folder), rows=2, length=112)
    assert plain.perplexity == pytest.approx(perplexity(logits_of(folder, ids), ids), rel=1e-3)
    assert (plain.bpw, plain.kl) == (16, 0) and 0 < 10 * fine.kl < coarse.kl < 0.1
