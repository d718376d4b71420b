"""The parts of a calibrated conversion, against transformers and against theory."""

import itertools
import random

import pytest
import torch

from kodkod.commands.convert.openings import encode_openings
from kodkod.engine.formats.exl2 import QuantGroup
from kodkod.errors import KodkodError
from kodkod.kernels.viterbi import tile_search
from kodkod.models.specs import MatrixSpec
from kodkod.quantize.calibration import SampledText, UserText
from kodkod.quantize.exl2 import gptq
from kodkod.quantize.exl3 import trellis
from kodkod.quantize.exl3.rates import choose_rates
from kodkod.quantize.forward.block import PlainBlock, PlainHead, Stream
from kodkod.quantize.hessian import Moments
from kodkod.quantize.sensitivity import measure_sensitivity
from kodkod.quantize.source import SourceModel
from kodkod.system.progress import no_progress
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.convert.decoders import decode
from tests.commands.convert.runs import CPU, TEXT, TOKENS, original, scores
from tests.vectors import relative_error

FAMILIES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 20}),
    ("qwen2", {}),
    ("qwen3", {}),
]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def quantized(name, weight, hessian, bits):
    if name == "exl2":
        tensors = gptq.quantize(
            weight, Moments(hessian, hessian.diag()), [QuantGroup(32, bits)] * (len(hessian) // 32), lambda _: None
        )
    else:
        search = tile_search(trellis.CODEBOOK, bits, CPU)
        tensors = trellis.quantize(weight, hessian, torch.ones(len(weight)), bits, search, lambda _: None)
    return decode(tensors, "")


@pytest.mark.parametrize(("family", "overrides"), FAMILIES)
def test_the_converters_forward_pass_is_that_of_transformers(tmp_path, family, overrides):
    source = SourceModel(tiny.dense(tmp_path, family, **overrides))
    stream = Stream(source, torch.tensor([TOKENS]), CPU)
    for spec in source.architecture.blocks:
        stream.advance(PlainBlock.read(source, spec, CPU))
    got = PlainHead(source, CPU).logits(stream.batches[0][0]).softmax(-1)
    torch.testing.assert_close(got, scores(original(tmp_path)).softmax(-1), atol=1e-4, rtol=0)


def test_sensitivity_is_the_fisher_information(tmp_path):
    source = SourceModel(tiny.dense(tmp_path / "source"))
    tokens = torch.randint(3, tiny.VOCAB_SIZE, (64, 64), generator=torch.Generator().manual_seed(0))
    found = measure_sensitivity(source, tokens, CPU, tmp_path, no_progress)

    model, outputs = original(source.folder), {}
    matrices = [matrix for matrix in source.matrices if not matrix.name.endswith(("o_proj", "down_proj"))]
    for matrix in matrices:
        model.get_submodule(matrix.name).register_forward_hook(lambda *call, m=matrix: outputs.update({m: call[2]}))
    logits = model(tokens).logits.flatten(0, 1)
    labels = torch.multinomial(logits.softmax(-1), 1, generator=torch.Generator().manual_seed(1))[:, 0]
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    for matrix, gradient in zip(outputs, torch.autograd.grad(loss, list(outputs.values())), strict=True):
        fisher = gradient.square().mean((0, 1))
        assert relative_error(found[matrix], fisher + 0.1 * fisher.mean()) < 0.2, matrix


@pytest.mark.parametrize(("family", "overrides"), FAMILIES[1:3])
def test_sampled_text_is_as_likely_as_the_models_own(tmp_path, family, overrides):
    source = SourceModel(tiny.dense(tmp_path / "source", family, max_position_embeddings=64, **overrides))
    rows = SampledText(source, Tokenizer(source.folder), [[5, 6], [7, 8]]).rows(CPU, tmp_path, no_progress)
    assert rows[:3, :2].tolist() == [[5, 6], [7, 8], [5, 6]] and len(rows.unique(dim=0)) == len(rows) == 64
    with torch.no_grad():
        logprobs = original(source.folder)(rows).logits[:, 1:-1].log_softmax(-1)
    surprise, entropy = -logprobs.gather(2, rows[:, 2:, None]).mean(), -(logprobs.exp() * logprobs).sum(2).mean()
    assert abs(surprise / entropy - 1) < 0.04


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}"])
def test_openings_use_the_chat_template_if_it_works(tmp_path, caplog, template):
    tokenizer = Tokenizer(tiny.dense(tmp_path))
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    first = encode_openings(SourceModel(tmp_path), tokenizer)[:3]
    assert first[2][0] == tokenizer.encode("Question" if template else "<|im_start|>")[0]
    assert ("will not use the chat template" in caplog.text) == bool(template)


def test_a_long_text_is_read_all_over_and_a_short_one_is_remarked_on(tmp_path, caplog):
    source, tokenizer = SourceModel(tiny.dense(tmp_path)), Tokenizer(tmp_path)
    rows = UserText(source, tokenizer, "a.txt", "a " * 100_000 + "7 " * 100_000).rows(CPU, tmp_path, no_progress)
    assert rows.shape == (8, 512) and not set(rows[0].tolist()) >= set(rows[-1].tolist()) and not caplog.records
    UserText(source, tokenizer, "a.txt", TEXT[:300])
    assert "wants about 4,096" in caplog.text
    with pytest.raises(KodkodError, match=r"a\.txt has only \d+ tokens"):
        UserText(source, tokenizer, "a.txt", "Hello")


@pytest.mark.parametrize("name", ["exl2", "exl3"])
def test_error_feedback_comes_near_its_bound(name):
    """At best the loss falls from the Hessian's trace to that of D in its LDL factors."""
    spectrum, basis = torch.logspace(0, -3, 256), torch.linalg.qr(noise(256, 256)).Q
    weight, hessian = noise(128, 256), basis * spectrum @ basis.T
    errors = (quantized(name, weight, each, 4) - weight for each in (hessian, torch.eye(256)))
    with_feedback, without = ((error @ hessian * error).sum() for error in errors)
    assert with_feedback / without < 1.25 * torch.linalg.cholesky(hessian).diag().square().sum() / hessian.trace()


@pytest.mark.parametrize(("rate", "upstreams"), [(1, 0.278), (2.5, 0.0346), (4, 0.0045), (6, 0.00031), (8, 0.000024)])
def test_uneven_channels_have_the_error_of_gaussian_tiles(rate, upstreams):
    weight = noise(128, 128) * torch.logspace(-2, -1, 128)
    assert relative_error(quantized("exl3", weight, torch.eye(128), rate), weight) ** 2 < 1.1 * upstreams


def test_a_wide_matrix_is_the_same_in_pieces(monkeypatch):
    weight = noise(200, 128)
    whole = quantized("exl3", weight, torch.eye(128), 5)
    monkeypatch.setattr(trellis, "_COLUMNS", 128)
    assert relative_error(quantized("exl3", weight, torch.eye(128), 5), whole) < 0.01


@pytest.mark.parametrize("blocks", [1, 2, 30])
def test_rates_meet_any_target_and_follow_harm(blocks):
    chance = random.Random(blocks)
    shapes = [(640, 640), (640, 256), (640, 256), (640, 640), (640, 1536), (640, 1536), (1536, 640)] * blocks
    harms = {MatrixSpec(str(index), *shape): 10 ** chance.uniform(0, 3) for index, shape in enumerate(shapes)}
    for bits in [1.1, 8.0, *(chance.uniform(1.1, 8) for _ in range(8))]:
        rates = choose_rates(harms, dict.fromkeys(harms, 1), bits)
        stored = sum(m.size * rate + 16 * (m.in_features + m.out_features) + 32 for m, rate in rates.items())
        assert abs(stored / sum(matrix.size for matrix in harms) - bits) < 0.05
        for less, more in itertools.combinations(sorted(harms, key=harms.get), 2):
            assert less.size != more.size or rates[less] <= rates[more]
