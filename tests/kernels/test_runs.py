"""A draft's rows on the GPU kernels: they get the bits that they would alone, and other sequences stay apart."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kodkod.kernels.checks.experts import random_experts, unquantized
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.alike import alike_rows_of
from kodkod.kernels.ops.attention import AttentionSpec
from kodkod.kernels.ops.experts import Routing
from kodkod.kernels.ops.weights import moved
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.kernels.gpu.test_attention_ways import BOTH, CPU, SPEC, STANDARD, Pair, assert_rows_close

pytestmark = WIDE
PADDING = (3, 1, 1)
OF_THE_27B = AttentionSpec(24, 4, 256, 1 / 16, None, 4, 4, 64)
EXL2, GPTQ, MUL1 = mixed((6, 0.2, 32), (3, 1, 64)), mixed((4, 1, 32), zero_offset=1), partial(trellis, "mul1", 4)


def pair_of(spec, way):
    """With so few multiprocessors that a split has several KV tiles, and a batch fewer splits than a lone row."""
    ways, places = (BOTH, 2 * spec.kv_heads) if way == "fused" else (STANDARD, spec.kv_heads)
    return Pair(spec, ways, places, tuned=way != "portable")


def attended(pair, inputs, spans):
    step = pair.step(spans, len(spans), DEVICE)
    return pair.cache(*(x.to(DEVICE) for x in inputs), step).cpu()


@pytest.mark.parametrize(
    ("spec", "way"),
    [
        *((replace(SPEC, window=window), way) for window in (None, 500) for way in ("tuned", "fused", "portable")),
        *(slow_if_virtual(OF_THE_27B, way) for way in ("tuned", "fused")),
        slow_if_virtual(replace(OF_THE_27B, key_bits=8, value_bits=8), "tuned"),
        slow_if_virtual(AttentionSpec(10, 1, 128, 0.1, 7, 16, 16, 64, softcap=1.5), "tuned"),
        slow_if_virtual(AttentionSpec(2, 2, 96, 0.2, 40, 8, 3, 64, key_bias=True), "tuned"),
    ],
)
def test_attention_gives_a_run_the_bits_of_its_rows_alone(spec, way):
    """At 513 tokens the splits grow, and at 532 a window of 500 leaves its first KV tile."""
    pair = pair_of(spec, way)
    pair.check([(0, 506, 506)])
    inputs, spans = pair.inputs(32), [(0, 1, length) for length in range(507, 539)]
    expected = pair.reference(*inputs, pair.step(spans, 32, CPU))
    alone = torch.cat([attended(pair, [x[at : at + 1] for x in inputs], [span]) for at, span in enumerate(spans)])
    assert_rows_close(alone, expected)
    for first, rows, padding in ((0, 16, 0), (16, 16, 0), (3, 5, 3), (24, 2, 0), (20, 1, 15)):
        own = [torch.cat([x[first : first + rows], x[:1].expand(padding, -1)]) for x in inputs]
        got = attended(pair, own, spans[first : first + rows] + [PADDING] * padding)
        assert torch.equal(got[:rows], alone[first : first + rows]), (first, rows)


@pytest.mark.parametrize("way", ["tuned", "fused", "portable"])
def test_several_sequences_draft_in_one_step(way):
    pair = pair_of(SPEC, way)
    pair.check([(0, 300, 300), (1, 60, 60), (2, 30, 30)])
    runs = [*((0, 1, length) for length in range(301, 308)), (2, 1, 31), *((1, 1, length) for length in range(61, 68))]
    pair.check([*runs, PADDING], decodes=16, compared=15)


@pytest.mark.parametrize(
    ("backend_name", "make", "rows"),
    [
        slow_if_virtual("tuned", EXL2, 16),
        ("tuned", MUL1, 8),
        slow_if_virtual("tuned", partial(trellis, "mcg", 4), 8),
        slow_if_virtual("portable", MUL1, 16),
    ],
)
def test_a_product_with_several_splits_keeps_as_many_rows_alike_as_it_says(backend_name, make, rows):
    torch.manual_seed(0)
    projection = triton_backend(backend_name, target()).projection([moved(make(2304, 128), DEVICE)])
    assert alike_rows_of(projection) == rows
    x = torch.randn(16, 2304).half().to(DEVICE)

    def sums(x):
        found, splits = projection.multiply(projection.start(x))
        assert splits > 1
        return found.accumulators[0].sums.cpu()

    alone = torch.cat([sums(row[None]) for row in x[:rows]], dim=1)
    for count in (2, 4, 5, rows - 1, rows):
        assert torch.equal(sums(x[:count]), alone[:, :count])


@pytest.mark.parametrize(
    ("make", "total", "rows"),
    [(GPTQ, 4, 16), slow_if_virtual(unquantized, 4, 16), slow_if_virtual(MUL1, 12, 6)],
)
def test_experts_keep_as_many_rows_alike_as_they_say(make, total, rows):
    """The card is so small that one row would have its depth split, and several would not."""
    torch.manual_seed(0)
    routing, backend = (
        Routing(total, 4, True, range(total)),
        triton_backend("tuned", replace(target(), multiprocessors=16)),
    )
    experts = backend.experts(routing, random_experts(make, total, 2048, 128, DEVICE))
    assert alike_rows_of(experts) == rows
    x, scores = (torch.randn(rows, width).half().to(DEVICE) for width in (2048, total))
    alone = torch.cat([experts(x[at : at + 1], scores[at : at + 1].clone()) for at in range(rows)]).cpu()
    for count in (2, rows):
        assert torch.equal(experts(x[:count], scores[:count]).cpu(), alone[:count])
