"""Synthetic models are in the real formats, reach their size, and stay finite."""

import pytest
import torch

from kodkod.engine.core import Engine
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.loading.loader import load_checkpoint
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.engine.synthetic.tokenizer import synthetic_tokenizer
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import Finished, LoadOptions, Output, Request


@pytest.mark.parametrize(
    ("shape", "format", "bits", "weights"),
    [
        ("llama-2-7b", "exl2", 4.0, 6_476_005_376),
        ("llama-3.1-8b", "exl2", 2.5, 6_979_321_856),
        ("llama-3.1-8b", "exl2", 6.5, 6_979_321_856),
        ("llama-3.1-8b", "exl3", 4.0, 6_979_321_856),
        ("llama-3.1-8b", "exl3", 3.3, 6_979_321_856),
        ("llama-2-7b", "fp16", 16, 6_476_005_376),
    ],
)
def test_the_blocks_have_the_size_asked_for(shape, format, bits, weights):
    checkpoint = synthetic_checkpoint(shape, format, bits)
    nbytes = sum(checkpoint.info(name).nbytes for name in checkpoint if "_proj." in name)
    assert 8 * nbytes / weights == pytest.approx(bits, abs=0.02)
    assert checkpoint.bits == pytest.approx(bits, abs=0.01)


def test_a_step_of_the_27b_reads_13_billion_bytes():
    checkpoint = synthetic_checkpoint("qwen3.5-27b", "exl3", 4.0)
    read = sum(checkpoint.info(name).nbytes for name in checkpoint if not name.startswith(("model.embed", "mtp.")))
    assert read == pytest.approx(13.1e9, rel=0.01) and sum(name.endswith("A_log") for name in checkpoint) == 48
    head = sum(checkpoint.info(name).nbytes for name in checkpoint if name.startswith("mtp."))
    assert head == pytest.approx(5120 * (2 * 5120 + 3 * 6144 + 2 * 1024 + 3 * 17408) / 2, rel=0.01)


def test_exl2_mixes_widths_and_shares_permutations_as_the_converter_does():
    checkpoint = synthetic_checkpoint("llama-2-7b", "exl2", 4.0, layers=1)
    names = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up"]
    q, k, v, o, gate, up = (checkpoint.read(f"model.layers.0.{name}_proj.q_invperm").tolist() for name in names)
    assert q == k == v and gate == up
    assert len({tuple(q), tuple(o), tuple(gate), tuple(range(4096))}) == 4
    assert checkpoint.read("model.layers.0.mlp.down_proj.q_groups")[::2].tolist() == [8] * 18 + [4] * 82
    assert checkpoint.read("lm_head.q_groups")[::2].tolist() == [8] * 5 + [6] * 27


@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_a_product_keeps_the_magnitude_of_its_input(format):
    checkpoint = synthetic_checkpoint("llama-3.1-8b", format, 3.5, layers=1)
    stored = find_linear(checkpoint, "model.layers.0.self_attn.k_proj", 4096, 1024)
    y = Kernels(torch.device("cpu"), "reference").linear(stored.read("cpu"))(torch.randn(8, 4096))
    assert float(y.std()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("format", "bits"), [("exl2", 2.2), ("exl3", 2.75), ("fp16", 16)])
def test_a_deep_model_generates_through_the_engine(format, bits):
    checkpoint = synthetic_checkpoint("tiny", format, bits, layers=32)
    options = LoadOptions(checkpoint.folder, devices=("cpu",))
    engine = Engine(load_checkpoint(checkpoint, options), synthetic_tokenizer(checkpoint), options)
    engine.submit(Request(0, (1, 2, 3), max_tokens=3))
    *outputs, last = (event for _ in range(3) for event in engine.step())
    assert last == Finished(0, "length", 3, 0, "max_new_tokens")
    assert all(isinstance(output, Output) and output.text == f" {output.tokens[0]}" for output in outputs)


def test_a_size_that_the_format_lacks_is_refused():
    with pytest.raises(KodkodError, match=r"EXL2 cannot average 1.5 bits per weight. Ask for 2.2 to 8"):
        synthetic_checkpoint("tiny", "exl2", 1.5)
