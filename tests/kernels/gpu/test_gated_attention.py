"""Qwen3.5's gated attention, whose gates the fused decode applies itself."""

from dataclasses import replace

import pytest
import torch

from benchmarks.ahead_of_time import target_of
from benchmarks.tracing import launches_per_layer
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.dense import check_attention
from kodkod.kernels.choice.chooser import PIN_VARIABLE
from kodkod.kernels.gpu.attention import TritonAttention
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.fused_ops import ProductSource
from kodkod.kernels.gpu.fusion.operands import SQUARE_PARTS, Accumulator, PartialSquares, Sums
from kodkod.kernels.gpu.tuned import fused_decode
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.projection import Identity
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.protocol.types import CacheMode
from tests import families
from tests.engine import forward
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, marked, slow_if_virtual, wide
from tests.kernels.gpu.test_attention_ways import BOTH, CPU, Pair, assert_rows_close, launches_of, pinned, rotary_of
from tests.vectors import relative_error

SPEC = AttentionSpec(3, 1, 64, 0.125, None, 8, 8, 64, gated=True)


def exl3_sums(spec, rows, generator):
    """A product in three splits, with biases and under a deferred norm, and the values that it stands for."""
    parts = torch.rand(rows, SQUARE_PARTS, generator=generator) + 1
    accumulators, values = [], []
    for width in spec.widths:
        padded = -(-width // 128) * 128
        sums = torch.randn(3, rows, padded, generator=generator)
        scales, bias = torch.randn(2, width, generator=generator).half()
        normed = sums.sum(0) / parts[:, :2].sum(1, keepdim=True).sqrt()
        values.append((hadamard(normed, 128)[:, :width] * scales + bias).half())
        accumulators.append(Accumulator(sums.to(DEVICE), padded, width, (scales.to(DEVICE),), (bias.to(DEVICE),)))
    return ProductSource(Sums(tuple(accumulators), (PartialSquares(parts.to(DEVICE), 256),)), 3, rows), values


@pytest.mark.parametrize(
    "spec",
    [
        slow_if_virtual(replace(SPEC, heads=12, kv_heads=2, head_dim=256, scale=1 / 16, halved=32)),
        slow_if_virtual(replace(SPEC, heads=6, kv_heads=2, head_dim=96)),  # gates and queries share Hadamard blocks
        wide(replace(SPEC, heads=9, head_dim=32, key_bits=16, value_bits=16)),
    ],
    ids=lambda spec: str(spec.head_dim),
)
def test_queries_and_gates_are_finished_from_exl3_sums(spec):
    pair = Pair(spec, BOTH)
    for spans in ([(0, 1, 1), (0, 1, 2), (0, 1, 3), (1, 1, 1)], [(0, 1, 300), (1, 1, 2)]):  # a draft, then two splits
        rows = len(spans)
        source, (both, k, v) = exl3_sums(spec, rows, pair.generator)
        q, gates = (x.flatten(1) for x in both.view(rows, spec.heads, 2, spec.head_dim).unbind(2))
        expected = pair.reference(q, k, v, pair.step(spans, rows, CPU)) * gates.float().sigmoid()
        (got,) = pair.cache._in_one_launch(source, pair.step(spans, rows, DEVICE), Identity()).values()
        assert_rows_close(got, expected)


@marked(SLOW_IF_VIRTUAL)
def test_the_contest_and_the_self_check_notice_lost_gates(monkeypatch):
    monkeypatch.setattr("kodkod.kernels.choice.trials._CONTEXT", 512)
    backend, launch = triton_backend("tuned", pinned("fused-attention")), fused_decode.launch
    check_attention(backend, SPEC, False, DEVICE)

    def without_gates(kernel, grid, *arguments, **options):
        arguments[1].accumulators[0].sums.view(-1, 2, SPEC.head_dim)[:, 1] = 0
        launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(fused_decode, "launch", without_gates)
    with pytest.raises(ArithmeticError, match="is off by"):
        triton_backend("tuned", pinned("fused-attention")).attention(SPEC, 1, rotary_of(SPEC, DEVICE), None)
    monkeypatch.setattr(TritonAttention, "_choose", lambda *_: BOTH._replace(packed=False))
    with pytest.raises(Disagreement):
        check_attention(backend, SPEC, False, DEVICE)


@marked(SLOW_IF_VIRTUAL)
def test_a_model_gives_the_references_logits(tmp_path, monkeypatch):
    monkeypatch.setenv(PIN_VARIABLE, "fused-attention")
    monkeypatch.setattr("kodkod.kernels.choice.trials._CONTEXT", 512)
    folder, tokens = families.quantized(tmp_path, "qwen3.5", "exl2"), list(range(40, 60))
    sizes = {"max_seq_len": 64, "cache_size": 128, "chunk_size": 64, "cache_mode": CacheMode(8, 8)}
    expected = forward.logits(forward.load(folder, **sizes), tokens)
    model, launched = forward.load(folder, devices=("cuda:0",), kernels="tuned", **sizes), launches_of(monkeypatch)
    assert relative_error(forward.logits(model, tokens).cpu(), expected) < 0.02
    assert [name for name, _ in launched].count("fused_decode") == 4


@pytest.mark.slow
@pytest.mark.parametrize("layers", [4, 5], ids=["attention", "delta-net"])
def test_a_layer_of_the_27b_decodes_in_five_launches(layers, monkeypatch):
    monkeypatch.setenv(PIN_VARIABLE, "fused-attention")
    checkpoint = synthetic_checkpoint("qwen3.5-27b", "exl3", 4.0, layers=layers, vocab_size=512)
    assert launches_per_layer(checkpoint, target_of(86)) == 5
