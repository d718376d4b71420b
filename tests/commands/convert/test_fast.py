"""The fast converter's output, read back by a decoder that shares no code with kodkod."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

from kodkod.checkpoint.folder import check_folder
from kodkod.errors import KodkodError
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.quantize import output
from kodkod.quantize.exl2.fast import convert_fast
from tests import tiny
from tests.commands.convert.decoders import EXL2_SUFFIXES, decode
from tests.engine.forward import load, logits
from tests.vectors import relative_error

SIZES = {"hidden_size": 256, "intermediate_size": 352, "num_hidden_layers": 1}
TOKENS = list(range(40, 100))


@cache
def gaussian_error(bits):
    """The least relative error of EXL2's levels on Gaussian values that all share one scale."""
    values = np.random.default_rng(0).standard_normal(20_000)
    half = 2 ** (bits - 1)
    scales = np.linspace(1.5, 4.5, 31)[:, None] / half
    errors = (values / scales).round().clip(-half, half - 1) * scales - values
    return np.sqrt((errors**2).mean(1).min())


def matrix_names(source_tensors):
    return [name.removesuffix("weight") for name in source_tensors if name.endswith("_proj.weight")]


@pytest.fixture
def source(tmp_path):
    return tiny.dense(tmp_path / "source", dtype=torch.bfloat16, **SIZES)


@pytest.mark.parametrize("bits", [2.2, 2.25, 2.5, 3.0, 3.37, 4.2, 5.0, 6.0, 6.9, 8.0])
def test_size_and_error_follow_the_target(tmp_path, source, bits):
    achieved = convert_fast(source, tmp_path / "out", bits)
    original, packed = load_file(source / "model.safetensors"), load_arrays(tmp_path / "out" / "output.safetensors")
    names = matrix_names(original)
    size = 8 * sum(packed[name + suffix].nbytes for name in names for suffix in EXL2_SUFFIXES)
    assert achieved == pytest.approx(size / sum(original[name + "weight"].numel() for name in names))
    assert abs(achieved - bits) < 0.05
    for name in names:
        widths = packed[name + "q_groups"][0::2].tolist()
        assert widths == sorted(widths, reverse=True)
        assert relative_error(decode(packed, name), original[name + "weight"]) < 1.02 * gaussian_error(widths[-1])


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_names_types_and_shapes(tmp_path, family):
    source = tiny.dense(tmp_path / "source", family, dtype=torch.bfloat16, vocab_size=387, tie_word_embeddings=True)
    (source / "model.safetensors.index.json").write_text("{}")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    convert_fast(source, tmp_path / "out", 5.0, head_bits=8)
    original, packed = load_file(source / "model.safetensors"), load_arrays(tmp_path / "out" / "output.safetensors")
    original["lm_head.weight"] = original["model.embed_tokens.weight"]

    expected = {}
    for name, tensor in original.items():
        prefix = name.removesuffix("weight")
        if prefix.endswith(("_proj.", "lm_head.")):
            columns, groups = -(-len(tensor) // 32) * 32, len(packed[prefix + "q_scale_max"])
            shapes = [(len(packed[prefix + "q_weight"]), columns), (2 * groups,), (groups, columns // 8), (groups,)]
            dtypes = ["int32", "int16", "int32", "float16", "int32"]
            layout = zip(EXL2_SUFFIXES, dtypes, [*shapes, (tensor.shape[1],)], strict=True)
            expected |= {prefix + suffix: (dtype, shape) for suffix, dtype, shape in layout}
        else:
            heads = {"q_norm": (4,), "k_norm": (2,)}.get(name.split(".")[-2], ())
            expected[name] = ("float16", (*heads, *tensor.shape))
            assert (packed[name] == tensor.half().numpy()).all()
    assert {name: (str(array.dtype), array.shape) for name, array in packed.items()} == expected

    head = decode(packed, "lm_head.")
    assert relative_error(head[:387], original["lm_head.weight"]) < 0.01
    assert len(head) == 416 and not head[387:].any()
    copied = {path.name for path in source.iterdir() if not path.name.startswith("model.")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == copied | {"output.safetensors"}
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config.pop("quantization_config").items() >= {"quant_method": "exl2", "bits": 5.0, "head_bits": 8}.items()
    assert config == json.loads((source / "config.json").read_text())


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_converted_shards_load_and_stay_close(tmp_path, monkeypatch, family):
    monkeypatch.setattr(output, "SHARD_BYTES", 60_000)
    source = tiny.dense(tmp_path / "source", family)
    convert_fast(source, tmp_path / "out", 8.0, head_bits=8)
    assert list((tmp_path / "out").glob("output-00002-of-0000?.safetensors"))
    assert relative_error(logits(load(tmp_path / "out"), TOKENS), logits(load(source), TOKENS)) < 0.08


@pytest.mark.parametrize("head_bits", [2, 3, 4, 5, 6, 8])
def test_head_bits(tmp_path, source, head_bits):
    convert_fast(source, tmp_path / "out", 4.0, head_bits)
    widths = load_arrays(tmp_path / "out" / "output.safetensors")["lm_head.q_groups"][0::2]
    assert widths.min() == head_bits and widths.mean() < head_bits + 0.8


def test_zero_and_minute_weights_survive(tmp_path, source):
    prefix = "model.layers.0.mlp."
    minute = 2e-4 * torch.randn(256, 352, generator=torch.Generator().manual_seed(0))
    tiny.edit_tensors(source, {prefix + "up_proj.weight": torch.zeros(352, 256), prefix + "down_proj.weight": minute})
    convert_fast(source, tmp_path / "out", 8.0)
    packed = load_arrays(tmp_path / "out" / "output.safetensors")
    assert not decode(packed, prefix + "up_proj.").any()
    assert relative_error(decode(packed, prefix + "down_proj."), minute) < 0.03


def test_progress_rises_to_its_total_before_the_folder_appears(tmp_path, source):
    calls = []
    convert_fast(
        source, tmp_path / "out", 4.0, progress=lambda *call: calls.append((*call, (tmp_path / "out").exists()))
    )
    done, totals, existed = zip(*calls, strict=True)
    assert list(done) == sorted(set(done)) and set(totals) == {done[-1]} and not any(existed)


@pytest.mark.parametrize("existing", [False, True])
def test_an_interruption_leaves_nothing_and_can_be_repeated(tmp_path, source, existing):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    if existing:
        (tmp_path / "out").mkdir()
    before = set(tmp_path.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        convert_fast(source, tmp_path / "out", 4.0, progress=interrupt)
    assert set(tmp_path.rglob("*")) == before
    convert_fast(source, tmp_path / "out", 4.0)
    check_folder(tmp_path / "out")


def test_nothing_is_overwritten(tmp_path, source):
    before = {path: path.read_bytes() for path in source.iterdir()}
    for taken in (source, source / "config.json"):
        with pytest.raises(KodkodError, match="already exists"):
            convert_fast(source, taken, 4.0)
    with pytest.raises(KodkodError, match="cannot be written"):
        convert_fast(source, source / "config.json" / "out", 4.0)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(
    ("build", "bits", "head_bits", "message"),
    [
        (tiny.exl2, 4.0, 6, "already quantized"),
        (tiny.exl3, 4.0, 6, "already quantized"),
        (tiny.dense, 1.5, 6, "Ask for 2 to 8"),
        (tiny.dense, float("nan"), 6, "Ask for 2 to 8"),
        (tiny.dense, 2.0, 6, "cannot be smaller than 2.5"),
        (tiny.dense, 4.0, 7, "head cannot have 7"),
        (lambda folder: tiny.dense(folder, intermediate_size=100), 4.0, 6, "multiple of 32"),
    ],
)
def test_refusals(tmp_path, build, bits, head_bits, message):
    with pytest.raises(KodkodError, match=message):
        convert_fast(build(tmp_path / "source"), tmp_path / "out", bits, head_bits)
    assert not (tmp_path / "out").exists()


def test_a_kind_of_layer_without_a_forward_pass_is_refused(tmp_path, source, monkeypatch):
    monkeypatch.setattr("kodkod.quantize.source.CONVERTIBLE", set())
    with pytest.raises(KodkodError, match="cannot be converted yet"):
        convert_fast(source, tmp_path / "out", 4.0, 6)
    assert not (tmp_path / "out").exists()


def test_nan_weights_are_refused(tmp_path, source):
    weight = torch.ones(256, 352)
    weight[7, 9] = torch.nan
    tiny.edit_tensors(source, {"model.layers.0.mlp.down_proj.weight": weight})
    with pytest.raises(KodkodError, match=r"down_proj.*NaN"):
        convert_fast(source, tmp_path / "out", 4.0)


@pytest.mark.slow
def test_a_real_model_at_six_bits_stays_close_to_transformers(tmp_path):
    source = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert convert_fast(source, tmp_path / "out", 6.0) == pytest.approx(6.0, abs=0.005)
    text = (tiny.VECTORS.parents[2] / "LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(text)
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
    got = logits(load(tmp_path / "out", max_seq_len=512), tokens, chunk=128).log_softmax(-1)
    assert (expected.exp() * (expected - got)).sum(-1).mean() < 0.05
