"""Conversions of every family, against transformers and the names that the real converters use."""

import json
import logging
import re
from functools import cache

import pytest
import torch
import transformers

from kodkod.quantize import output
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.quantize.forward import past
from kodkod.quantize.forward.attention import Positions
from kodkod.quantize.forward.block import PlainBlock, PlainHead
from kodkod.quantize.source import SourceModel
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.commands.convert.decoders import decode, read_tensors
from tests.commands.convert.runs import CPU, TEXT, TOKENS, convert, digests, divergence, stop_at
from tests.engine.forward import load, logits
from tests.vectors import relative_error

ALL = list(families.FAMILIES)


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in ALL]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    @cache
    def build(name):
        return families.build(root / name, name)

    return build


def layout(folder):
    """Of the text model, but for what is free: a matrix's widths, its codebook, and the padding of its bias."""
    free = {"trellis": 2, "q_weight": 0, "q_groups": 0, "q_scale": 0, "q_scale_max": 0, "bias": 0}
    return {
        key: (x.dtype.is_floating_point, [n for axis, n in enumerate(x.shape) if axis != free.get(key.split(".")[-1])])
        for key, x in read_tensors(folder).items()
        if not key.endswith((".mul1", ".mcg")) and "vis" not in key and "projector" not in key
    }


@pytest.mark.parametrize("name", slow_but("gemma2", "glm4", "granite4", "phi4-mini", "ministral3", "qwen3.5-moe"))
def test_hidden_states_logits_and_gradients_are_those_of_transformers(folder_of, name):
    source, tokens = SourceModel(folder_of(name)), torch.tensor([TOKENS[:150], TOKENS[50:]])
    auto = families._model_class(transformers.AutoConfig.from_pretrained(source.folder))
    model = auto.from_pretrained(source.folder, dtype=torch.float32, attn_implementation="eager")
    expected = model(tokens, output_hidden_states=True)
    states = [source.embed(tokens).requires_grad_()]
    unit = getattr(
        model.config.get_text_config(), "residual_multiplier", 1
    )  # Granite's residual is kept divided by this
    for index, spec in enumerate(source.architecture.blocks):
        layer = re.search(r"layers\.(\d+)", spec.matrices[0].name)[1] if "nemotron" in name else index
        theirs = expected.hidden_states[int(layer)]  # a block of Nemotron's may be two layers
        assert relative_error(states[-1].detach()[..., : theirs.shape[-1]] * unit, theirs.detach()) < 1e-5
        states.append(PlainBlock.read(source, spec, CPU)(states[-1], Positions(150)).result)
    head, last = PlainHead(source, CPU), states[-1].detach().flatten(0, 1)
    got = head.logits(last)
    assert relative_error(got, expected.logits.detach().flatten(0, 1)) < 2e-5

    direction = torch.randn(got.shape, generator=torch.Generator().manual_seed(0))
    ours = torch.autograd.grad(states[-1], states[0], head.gradient(last, got, direction).view_as(states[-1]))
    theirs = torch.autograd.grad(expected.logits.flatten(0, 1), expected.hidden_states[0], direction)
    assert relative_error(ours[0][..., : theirs[0].shape[-1]] / unit, theirs[0]) < 1e-4


@pytest.mark.parametrize("name", slow_but("ministral3", "qwen3.5-moe"))
def test_a_token_at_a_time_gives_the_same_logits(tmp_path, monkeypatch, folder_of, name):
    monkeypatch.setattr(past, "_STORED", torch.float32)  # rounding could tip a choice of experts
    source, tokens = SourceModel(folder_of(name)), TOKENS[:70]
    blocks, head = [PlainBlock.read(source, spec, CPU) for spec in source.architecture.blocks], PlainHead(source, CPU)
    rows = []
    for step, token in enumerate(tokens):
        x = source.embed(torch.tensor([[token], [5]]))
        for index, block in enumerate(blocks):
            x = block(x, Positions(len(tokens), step), past.Past(tmp_path / str(index))).result
        rows.append(head.logits(x[0]))
    assert relative_error(torch.cat(rows), families.expected_logits(source.folder, tokens)) < 2e-5


@pytest.mark.parametrize("name", slow_but("gemma3-vision", "glm4", "mixtral"))
def test_plain_rounding_loads_under_the_real_names(tmp_path, folder_of, name):
    source, out = folder_of(name), tmp_path / "out"
    assert abs(convert_fast(source, out, 8, 8) - 8) < 0.05
    assert layout(out) == layout(families.quantized(tmp_path / "real", name, "exl2"))
    config, tensors = json.loads((source / "config.json").read_text()), read_tensors(out)
    for entry in read_tensors(source).items():
        for key, x in families._split(*entry, config.get("text_config", config)):
            if key.removesuffix("weight") + "q_weight" in tensors:
                assert relative_error(decode(tensors, key.removesuffix("weight"))[: len(x)], x) < 0.03, key
            elif "projector" not in key:
                assert (tensors[key] == x.to(tensors[key].dtype)).all(), key
    assert divergence(families.expected_logits(source, TOKENS), logits(load(out), TOKENS)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "name"),
    [
        *(("exl2", name) for name in ALL),
        *(
            ("exl3", name)
            for name in ("gemma3-vision", "gemma4-e", "gemma4-moe", "glm4", "nemotron-h", "qwen3.5-moe", "qwen4")
        ),
    ],
)
def test_calibration_beats_plain_rounding_in_the_engine(tmp_path, folder_of, name, format):
    """The Nemotrons use all their experts here. With two of six, rounding makes the latent one's routers choose
    otherwise for one token in 13, and those tokens have four fifths of the divergence."""
    sizes = {"num_experts_per_tok": 6} if name in ("nemotron-h-latent", "nemotron-h-moe") else {}
    source = families.build(tmp_path / "source", name, **sizes) if sizes else folder_of(name)
    out = convert(source, tmp_path / "out", format, 5.3, 8)
    convert_fast(source, tmp_path / "fast", 5.3, 8)
    assert layout(out) == layout(families.quantized(tmp_path / "real", name, format))
    tokens = Tokenizer(source).encode(TEXT)[-300:]
    expected = families.expected_logits(source, tokens)
    ours, plain = (divergence(expected, logits(load(each), tokens)) for each in (out, tmp_path / "fast"))
    assert ours < min(0.7 * plain, 0.05)


@pytest.mark.slow
def test_an_exl3_hybrid_keeps_each_plain_tensor_as_the_real_converter_does(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(output, "SHARD_BYTES", 200_000)
    source = families.build(tmp_path / "source", "qwen3.5-moe", num_experts=2, tie_word_embeddings=True)
    wide = ("A_log", "linear_attn.norm.weight")
    stored = {key: x if key.endswith(wide) else x.bfloat16() for key, x in read_tensors(source).items()}
    tiny.edit_tensors(source, stored | {"lm_head.weight": tiny.ABSENT, "mtp.fc.weight": torch.ones(4, 4)})
    tiny.edit_config(source, tie_word_embeddings=True)
    out = convert(source, tmp_path / "out", "exl3", 6, text=TEXT[:1000])

    tensors, halved = read_tensors(out), ("mlp.gate.weight", "_gate.weight", "proj_a.weight", "proj_b.weight")
    kept = tensors.keys() & stored.keys()
    assert {key for key in stored if key.endswith(halved + wide) or ".visual." in key} < kept
    for key in kept:
        wanted = stored[key].half() if key.endswith(halved) else stored[key]
        assert tensors[key].dtype == wanted.dtype and torch.equal(tensors[key], wanted), key
    assert "lm_head.trellis" in tensors and "mtp.fc.weight" not in tensors
    assert "vision tower" in caplog.text and "does not use: mtp.fc.weight." in caplog.text
    index, config = (json.loads((out / file).read_text()) for file in ("model.safetensors.index.json", "config.json"))
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


def test_gemmas_projector_is_named_as_exllama_has_it_and_fused_matrices_are_not_missed(tmp_path, folder_of, caplog):
    for name in ("glm4", "gemma3-vision"):
        convert_fast(folder_of(name), tmp_path / name, 5)
    assert "leaves out" not in caplog.text
    before, after = read_tensors(folder_of(name)), read_tensors(tmp_path / name)
    stem = "multi_modal_projector.mm_input_projection"
    assert torch.equal(after[f"{stem}.weight"], before[f"{stem}_weight"])


@pytest.mark.slow
def test_a_stopped_hybrid_with_experts_ends_in_the_same_files(tmp_path, folder_of):
    source = folder_of("qwen3.5-moe")
    for stop in [("widths", 0.5), ("Quantizing", 0.6)]:
        with pytest.raises(KeyboardInterrupt):
            convert(source, tmp_path / "out", "exl2", bars=stop_at(*stop))
    assert digests(convert(source, tmp_path / "out", "exl2")) == digests(convert(source, tmp_path / "whole", "exl2"))
