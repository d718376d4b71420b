"""What a calibrated conversion writes, against the real converters' files and an independent decoder."""

import json

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.quantize import output
from kodkod.quantize.exl2.fast import convert_fast
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.cases import slow_but
from tests.commands.convert.decoders import EXL2_SUFFIXES, EXL3_SUFFIXES, decode, read_tensors
from tests.commands.convert.runs import SCHEMES, TEXT, TOKENS, convert, decoded, divergence, original, scores, watching
from tests.engine.forward import load, logits
from tests.vectors import Vector, relative_error


def stored_bits(source, folder):
    tensors, weights = read_tensors(folder), 0
    size = sum(8 * x.nbytes for name, x in tensors.items() if name.split("_proj.")[-1] in EXL2_SUFFIXES + EXL3_SUFFIXES)
    for name, weight in read_tensors(source).items():
        if name.endswith("_proj.weight"):
            trellis = tensors.get(name.replace("weight", "trellis"))
            weights += weight.numel() if trellis is None else 256 * trellis.shape[0] * trellis.shape[1]
    return size / weights


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("name", "tolerance"), [("exl2/all_widths", 0), ("exl3/mul1_k2p5", 2e-3), ("exl3/mul1_k4_in256_out384_bias", 2e-3)]
)
def test_the_decoder_reads_exllamas_own_layers(name, tolerance):
    tensors = Vector.open(name).tensors
    assert relative_error(decode(tensors, ""), tensors["expected_weight"]) <= tolerance


@pytest.mark.parametrize("name", slow_but(SCHEMES, "exl2"))
def test_the_files_are_laid_out_as_the_real_converters(tmp_path, name):
    real = tiny.VECTORS / name / "tiny-llama"
    config = read_json(real / "config.json")
    settings = config.pop("quantization_config")
    source = tiny.dense(tmp_path / "source", dtype=torch.bfloat16, **config | {"tie_word_embeddings": True})
    ours = convert(source, tmp_path / "out", name, settings["bits"], settings["head_bits"])

    def layout(folder):  # without the axes that follow a matrix's widths
        free = {"trellis": 2, "q_weight": 0, "q_groups": 0, "q_scale": 0, "q_scale_max": 0}
        return {
            key: (x.dtype, [size for axis, size in enumerate(x.shape) if axis != free.get(key.split(".")[-1])])
            for key, x in read_tensors(folder).items()
            if key.startswith(("model.", "lm_head."))
        }

    assert layout(ours) == layout(real)
    assert {path.name for path in ours.iterdir()} == {p.name for p in real.iterdir() if p.stem != "expected"}
    assert abs(stored_bits(source, ours) - settings["bits"]) < 0.05
    written = read_json(ours / "config.json")
    notes = written.pop("quantization_config")
    assert written == config | {"tie_word_embeddings": name == "exl2"}
    assert notes.keys() == settings.keys() | {"converter"}
    assert notes["calibration"].keys() == settings["calibration"].keys()
    assert all(notes[key] == settings[key] for key in settings.keys() - {"calibration", "out_scales"})
    if name == "exl3":
        storage, expected = (read_json(each / "quantization_config.json")["tensor_storage"] for each in (ours, real))
        assert {key: set(entry) for key, entry in storage.items()} == {key: set(e) for key, e in expected.items()}
        assert storage["lm_head"] == expected["lm_head"]
        assert not decode(read_tensors(ours), "lm_head.")[config["vocab_size"] :].any()


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("family", "bits"), [("qwen2", 5.63), pytest.param("qwen3", 4.2, marks=pytest.mark.slow)])
def test_the_engine_and_the_decoder_agree_and_beat_plain_rounding(tmp_path, monkeypatch, name, family, bits):
    monkeypatch.setattr(output, "SHARD_BYTES", 80_000)
    source = tiny.dense(tmp_path / "source", family)
    out = convert(source, tmp_path / "out", name, bits, 8)
    convert_fast(source, tmp_path / "fast", bits, 8)
    assert abs(stored_bits(source, out) - bits) < 0.05
    model = decoded(source, out)
    assert relative_error(logits(load(out), TOKENS), scores(model)) < 5e-3

    tokens = Tokenizer(source).encode(TEXT)[-300:]
    expected, plain = scores(original(source), tokens), scores(decoded(source, tmp_path / "fast"), tokens)
    assert divergence(expected, scores(model, tokens)) < 0.7 * divergence(expected, plain)
    shards = sorted(path.name for path in out.glob("*-0000?-of-0000?.safetensors"))
    assert len(shards) > 1
    if name == "exl3":
        places = read_json(out / "model.safetensors.index.json")["weight_map"]
        assert places.keys() == read_tensors(out).keys() and sorted(set(places.values())) == shards


@pytest.mark.parametrize("name", SCHEMES)
def test_zero_and_minute_weights_survive(tmp_path, name):
    source, prefix = tiny.dense(tmp_path / "source", num_hidden_layers=1), "model.layers.0.mlp."
    minute = 2e-4 * torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    tiny.edit_tensors(source, {prefix + "up_proj.weight": torch.zeros(96, 64), prefix + "down_proj.weight": minute})
    out = convert(source, tmp_path / "out", name, 7.0, 8)
    tensors = read_tensors(out)
    assert decode(tensors, prefix + "up_proj.").abs().max() < 1e-4
    assert relative_error(decode(tensors, prefix + "down_proj.")[:64, :96], minute) < 0.6
    assert divergence(scores(original(source)), logits(load(out), TOKENS)) < 0.01


def test_every_stage_rises_to_its_total_before_the_folder_looks_whole(tmp_path):
    stages = {}

    def note(label, done, total):
        stages.setdefault(label, []).append((done, total))
        assert [path.name for path in tmp_path.glob("out/*")] in ([], [".conversion"])

    convert(tiny.dense(tmp_path / "source"), tmp_path / "out", "exl2", bars=watching(note))
    assert [label[0] for label in stages] == ["1", "3", "4", "5"]
    for calls in stages.values():
        assert calls == sorted(calls) and {total for _, total in calls} == {calls[-1][0]}


@pytest.mark.parametrize(
    ("name", "bits", "sizes", "message"),
    [
        ("exl2", 2.0, {}, "cannot be smaller than"),
        ("exl2", 4.0, {"intermediate_size": 100}, "Convert this model to EXL3"),
        ("exl3", 1.0, {}, "nearest that it can have: -b 1.25"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_any_work(tmp_path, name, bits, sizes, message):
    with pytest.raises(KodkodError, match=message):
        convert(tiny.dense(tmp_path / "source", **sizes), tmp_path / "out", name, bits)
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("name", SCHEMES)
def test_a_gpu_converts_as_well_as_a_cpu_and_repeats_itself(tmp_path, name):
    source = tiny.dense(tmp_path / "source", "qwen2")
    devices = map(torch.device, ("cpu", "cuda:0", "cuda:0"))
    outs = [convert(source, tmp_path / str(index), name, device=device) for index, device in enumerate(devices)]
    on_cpu, on_gpu, again = (divergence(scores(original(source)), scores(decoded(source, out))) for out in outs)
    assert on_gpu == again < 1.3 * on_cpu


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ratio"), [("exl2", 0.8), ("exl3", 0.4)])
def test_a_real_model_beats_plain_rounding(tmp_path, name, ratio):
    """Its first three blocks, and the first tokens of its vocabulary, which are the commonest."""
    whole = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    model, source = original(whole), tmp_path / "source"
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:3], 3
    model.resize_token_embeddings(8192)
    model.save_pretrained(source)
    (source / "tokenizer.json").write_bytes((whole / "tokenizer.json").read_bytes())
    docs = sorted((tiny.VECTORS.parents[2] / "docs").rglob("*.md"))
    out = convert(source, tmp_path / "out", name, 4.2, 8, text="\n".join(path.read_text("utf-8") for path in docs))
    convert_fast(source, tmp_path / "fast", 4.2, 8)
    tokens = [token for token in Tokenizer(whole).encode(json.__doc__) if token < 8192][:512]
    ours, plain = (
        divergence(scores(model, tokens), scores(decoded(source, o), tokens)) for o in (out, tmp_path / "fast")
    )
    assert ours < ratio * plain
