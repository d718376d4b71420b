"""The bytes that a step moves, as the virtual GPU counts them, and what a draft adds to them."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.ahead_of_time import target_of
from benchmarks.verification import traffic
from kodkod.kernels.gpu.attention import TritonAttention, Ways
from kodkod.kernels.ops.attention import Prefill, Rotary, paged_step
from tests.kernels.compiling.test_ahead_of_time import output_of
from tests.kernels.gpu.test_attention_ways import SPEC
from tests.virtual_gpu.self_tests import stock_kernels


@pytest.mark.wide
@pytest.mark.parametrize(("cache_bytes", "reads"), [(1024, 1), (1023, 3)])
def test_programs_share_only_what_fits_the_l2_cache(monkeypatch, cache_bytes, reads):
    """Three programs read the same 1,024 bytes, and each writes as many."""
    monkeypatch.setattr(traffic, "_L2_BYTES", cache_bytes)
    x, out = torch.ones(4096), torch.zeros(3, 256)
    with traffic.counting(86) as moved:
        stock_kernels.copy[(3,)](x, out, 0, 256, 256)
        out.neg()
    assert moved == {"copy": 1024 * (reads + 3), "torch": 2 * out.nbytes} and out.all()


@pytest.mark.wide
@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "portable"])
def test_sixteen_rows_of_a_run_read_the_cache_once(monkeypatch, tuned):
    monkeypatch.setattr(traffic, "_L2_BYTES", 0)
    pages, card = 256, replace(target_of(86), multiprocessors=1)
    angles, table = torch.zeros(64 * pages, 32), torch.arange(pages, dtype=torch.int32)
    cache = TritonAttention(SPEC, pages, Rotary(angles, angles), None, card, tuned=tuned, ways=Ways())

    def passes(rows, **changes):
        step = paged_step(
            tuple(Prefill(1, 64 * pages - rows + n) for n in range(rows)), rows, table.repeat(rows, 1), 64
        )
        qkv = [torch.zeros(rows, width).half() for width in SPEC.widths]
        with traffic.counting(86) as moved:
            cache(*qkv, replace(step, **changes))
        waves = 64 * pages * 4 * cache.calibration.terms.shape[1]
        return moved["tuned_decode" if tuned else "portable_decode"] / (pages * SPEC.page_bytes + waves)

    assert 1 < passes(1) < 1.02 and 1 < passes(16) < 1.25  # each split reads the queries, and writes their sums
    assert passes(2, depths=None) > 2


@pytest.mark.slow
def test_seven_drafted_tokens_add_at_most_a_tenth_to_the_27bs_bytes():
    report = json.loads(output_of("benchmarks.kernel_costs", "--json", "--sm=86", "--case=verify"))
    assert 1 < report["verify_bytes_ratio"] <= 1.1
    # 24.35 billion weights at 4 bits and a head of 1.27 at 6; 16 layers of 32,768 tokens at 1,152 bytes.
    plain = report["step_bytes"]["plain"]
    assert plain["trellis_matmul"] == pytest.approx(13.13e9, rel=0.02)
    assert 0.6e9 < plain["tuned_decode"] < 0.66e9


@pytest.mark.slow
def test_the_timing_of_both_steps_can_be_rehearsed():
    report = json.loads(output_of("benchmarks.verification", "--rehearse", CUDA_VISIBLE_DEVICES=""))
    assert report["drafted"] == 7 and report["ratio"] == report["verify_seconds"] / report["plain_seconds"]
