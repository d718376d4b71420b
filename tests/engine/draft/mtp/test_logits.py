"""An MTP head's logits, for each guess of a chain, against transformers' modules."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from kodkod.engine.draft.head import SampledStep
from kodkod.engine.draft.mtp import chain, head
from kodkod.engine.runner.runner import Runner
from kodkod.engine.sampling.noise import token_words
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE, Drafting, Request
from tests import families, tiny
from tests.engine.draft.mtp import heads
from tests.engine.forward import load
from tests.vectors import relative_error

CHUNK, DEPTH, LIKELY = 48, 4, 128
# The chain begins on the second page, and goes on in the spare one.
TOKENS = torch.randint(3, tiny.VOCAB_SIZE, (127,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.inference_mode()
def guessed(folder, kernels, monkeypatch, device="cpu"):
    """The guesses after `TOKENS`, and the logits of each, which are -inf outside its vocabulary."""
    sizes = {"max_seq_len": 256, "chunk_size": CHUNK, "max_batch_size": 1}
    model = load(folder, kernels=kernels, devices=(device,), draft=Drafting(tokens=DEPTH, head="required"), **sizes)
    seen, pick = [], chain.pick
    ids = {word: token for token, word in enumerate(token_words(tiny.VOCAB_SIZE, torch.device("cpu")).tolist())}

    def watched(logits, words, dice):
        tokens = torch.tensor([ids[word] for word in words.flatten().tolist()])
        seen.append(torch.full((tiny.VOCAB_SIZE,), -torch.inf).scatter_reduce_(0, tokens, logits[0].cpu(), "amax"))
        return pick(logits, words, dice)

    monkeypatch.setattr(chain, "pick", watched)
    scheduler = Scheduler(model.info.cache_size // PAGE_SIZE, CHUNK, 1, pools=model.info.pools)
    runner, sequence = Runner(model, 1, CHUNK, False, mtp_slots=1), Sequence(Request(0, tuple(TOKENS[:-1])), 256)
    scheduler.add(sequence)
    while not len(runner.forward(plan := scheduler.plan())):
        scheduler.settle(plan.spans[0])
    drawn, row, dice = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in (TOKENS[-1:], [0], [[[0] * 4] * DEPTH])
    )
    step = SampledStep(plan, [sequence], drawn, row, dice)
    return head.mtp_head(model, runner, tiny.VOCAB_SIZE, False).guess(step, DEPTH)[0].tolist(), torch.stack(seen)


def with_head(tmp_path, name, format):
    """A model's folder, that of its plain twin, and the head's plain tensors."""
    if format == "plain":
        folder = twin = families.build(tmp_path / "model", name)
    else:
        folder = families.quantized(tmp_path / "model", name, format)
        twin = folder / "twin"
    tensors = heads.random_head(twin)
    tiny.edit_tensors(folder, tensors if format == "plain" else heads.packed(tensors, format, tmp_path / "scratch"))
    return folder, twin, tensors


@pytest.mark.parametrize(
    ("name", "format", "kernels", "cut"),
    [
        ("qwen3.5", "plain", "auto", False),
        ("qwen3.5", "exl2", "reference", True),
        ("qwen3.5-moe", "plain", "reference", True),
        ("qwen3.5-moe", "exl3", "reference", False),
        pytest.param("qwen3.5", "exl3", "auto", True, marks=pytest.mark.wide),
    ],
)
def test_each_guess_has_the_logits_of_transformers_modules(tmp_path, monkeypatch, name, format, kernels, cut):
    folder, twin, tensors = with_head(tmp_path, name, format)
    monkeypatch.setattr(head, "_MOST_MISSED", float(cut))
    tolerance = 0.03 if (format, kernels) == ("exl3", "auto") else 2e-3  # the CPU kernels round activations to 8 bits
    assert_logits(*guessed(folder, kernels, monkeypatch), twin, tensors, cut, tolerance)


@pytest.mark.slow
@pytest.mark.gpu
def test_an_exl3_head_on_a_gpu(tmp_path, monkeypatch, caplog):
    folder, twin, tensors = with_head(tmp_path, "qwen3.5", "exl3")
    monkeypatch.setattr(head, "_MOST_MISSED", 1.0)
    assert_logits(*guessed(folder, "auto", monkeypatch, "cuda:0"), twin, tensors, True, 0.01)
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.wide
@pytest.mark.parametrize("layout", ["separate experts", "tied", "a file of its own"])
def test_as_checkpoints_are_published(tmp_path, monkeypatch, layout):
    """Heads come in BF16, and the small models tie their logits to the embedding. ExLlamaV3 adds a head to an older
    conversion as one more file."""
    folder = families.build(tmp_path / "model", "qwen3.5-moe" if layout == "separate experts" else "qwen3.5")
    if layout == "tied":
        tiny.edit_tensors(folder, {"lm_head.weight": tiny.ABSENT})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    twin = shutil.copytree(folder, tmp_path / "twin")
    tensors = {name: tensor.bfloat16().float() for name, tensor in heads.random_head(twin).items()}
    if layout == "a file of its own":
        save_file(heads.packed(tensors, "exl3", tmp_path / "scratch"), folder / "mtp.safetensors")
    else:
        parts = (pair for entry in tensors.items() for pair in families._split(*entry, {}))
        tiny.edit_tensors(folder, {name: part.bfloat16() for name, part in parts})
    monkeypatch.setattr(head, "_MOST_MISSED", 1.0)
    assert_logits(*guessed(folder, "reference", monkeypatch), twin, tensors, True, 2e-3)


def assert_logits(guesses, logits, twin, tensors, cut, tolerance):
    expected = heads.expected_logits(twin, tensors, TOKENS, guesses)
    vocabulary = sorted({*range(LIKELY if cut else tiny.VOCAB_SIZE), *TOKENS[:-1]})
    assert all(row.isfinite().nonzero().flatten().tolist() == vocabulary for row in logits)
    assert guesses == logits.argmax(1).tolist()
    assert relative_error(logits[:, :LIKELY], expected[:, :LIKELY]) < tolerance
    assert relative_error(logits[:, vocabulary], expected[:, vocabulary]) < tolerance + (0.01 if cut else 0)
