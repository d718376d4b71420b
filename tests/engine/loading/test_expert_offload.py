"""`cpu_moe_offload_layers`."""

import pytest

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_base
from kodkod.kernels.cpu.offloaded_experts import OffloadedExperts
from kodkod.protocol.types import LoadOptions
from kodkod.text.tokenizer import Tokenizer
from tests import families
from tests.engine.scripted import run
from tests.kernels.device import DEVICE, WIDE, marked, slow_if_virtual, wide
from tests.models.test_family_serving import TOKENS, assert_close, request


def check(folder, name, format, layers, **options):
    families.quantized(folder, name, format)
    options = LoadOptions(folder, devices=(str(DEVICE),), max_seq_len=256, cpu_moe_offload_layers=layers, **options)
    model = load_base(Checkpoint(folder), options).ready()
    away = [isinstance(block.mlp.experts, OffloadedExperts) for block in model.segments[0].blocks]
    assert away == [layer < layers for layer in range(len(away))]
    [reply] = run(Engine(model, Tokenizer(folder), options), request(0, TOKENS[:6], 3))
    rows = families.expected_logits(folder / "twin", [*TOKENS[:6], *reply.tokens])[5:-1].log_softmax(-1)
    got = rows.new_tensor([entry.logprob for entry in reply.logprobs])
    assert_close(got, rows[range(3), reply.tokens], name, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format", "layers"), [("mixtral", "exl2", 1), ("qwen3.5-moe", "exl3", 99)])
@marked(WIDE)
def test_the_first_layers_keep_their_experts_on_the_cpu(tmp_path, name, format, layers):
    check(tmp_path, name, format, layers, kernels="tuned")


@pytest.mark.parametrize("format", [wide("exl2"), slow_if_virtual("exl3")])
def test_a_cards_graphs_pause_for_them(tmp_path, caplog, format):
    check(tmp_path, "qwen3-moe", format, 1)
    assert not caplog.records
