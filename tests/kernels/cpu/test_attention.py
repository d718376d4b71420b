"""The CPU's attention: against the reference, which defines the cache, and against itself under other schedules."""

from dataclasses import replace

import pytest
import torch

from kodkod.kernels.checks.random_weights import random_calibration
from kodkod.kernels.cpu.attention.cache import CpuAttention
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, Prefill, Rotary, paged_step
from kodkod.kernels.reference.attention import ReferenceAttention
from tests.kernels.cpu.isas import BEST, every_isa

LENGTH, PAGES = 300, 5
TABLES = torch.arange(2 * PAGES, 0, -1, dtype=torch.int32).view(PAGES, 2).T.contiguous()


def spec(heads, kv_heads, head_dim, bits, window=None, bias=False):
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *bits, 64, bias)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = [
    (spec(4, 2, 16, (16, 16)), False),
    (spec(3, 1, 80, (4, 5), window=150, bias=True), True),
    slow(spec(9, 3, 64, (4, 4)), False),
    slow(spec(14, 1, 128, (8, 6), window=7), True),
    slow(spec(2, 2, 256, (3, 2)), False),
    slow(spec(40, 1, 32, (7, 8)), False),
    slow(spec(2, 1, 96, (6, 3)), False),
    slow(spec(2, 1, 6, (5, 7), bias=True), False),
    slow(spec(2, 1, 64, (2, 4)), False),
    slow(replace(spec(4, 2, 64, (4, 4), window=150), sinks=True), False),
    slow(replace(spec(2, 1, 32, (16, 16)), sinks=True, softcap=2.0), True),
    slow(replace(spec(2, 1, 512, (8, 8)), value_eps=0.5), True),
]


def caches(spec, normed, isa):
    generator = torch.Generator().manual_seed(0)
    angles = torch.outer(torch.arange(LENGTH), torch.linspace(0, 1, spec.head_dim // 2))
    weights = [1 + torch.randn(n, spec.head_dim, generator=generator) / 4 for n in (spec.heads, spec.kv_heads)]
    state = spec, 2 * PAGES + 1, Rotary(angles.cos(), angles.sin()), HeadNorms(*weights, 1e-6) if normed else None
    reference, ours = ReferenceAttention(*state), CpuAttention(*state, isa)
    if spec.term_counts:
        reference.calibration = ours.calibration = random_calibration(spec, spec.term_counts[-1], generator)
    if spec.sinks:
        ours.sinks.copy_(reference.sinks.normal_(3, 1, generator=generator))
    widths = [n * spec.head_dim for n in (spec.heads, spec.kv_heads, spec.kv_heads)]
    return reference, ours, torch.randn(2, LENGTH, sum(widths), generator=generator), widths


def attend(cache, inputs, widths, chunks):
    """Two sequences. Each chunk says how many tokens each brings, and a 1 for the first is a decode."""
    done, outputs = [0, 0], [[], []]
    for counts in chunks:
        spans = tuple(Prefill(count, start + count) for count, start in zip(counts, done, strict=True))
        x = torch.cat([own[span.length - span.count : span.length] for own, span in zip(inputs, spans, strict=True)])
        decodes = 0 if counts[0] > 1 else 1 + (counts[1] == 1)
        parts = cache(*x.split(widths, 1), paged_step(spans, decodes, TABLES, 64)).split(counts)
        outputs, done = [[*own, part] for own, part in zip(outputs, parts, strict=True)], [s.length for s in spans]
    return torch.stack([torch.cat(own) for own in outputs])


@every_isa
@pytest.mark.parametrize(("spec", "normed"), CASES)
def test_it_is_the_references_and_the_same_to_the_bit_under_any_schedule(isa, spec, normed, monkeypatch):
    reference, ours, *given = caches(spec, normed, isa)
    whole = attend(ours, *given, [(LENGTH, LENGTH)])
    errors = (whole - attend(reference, *given, [(LENGTH, LENGTH)])).abs().amax(-1)
    assert errors.median() < 5e-4 and errors.max() < 0.5 / 2 ** min(spec.key_bits, spec.value_bits) + 2e-3
    for threads in (1, 3):  # several share out a decode's context
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        chunks = [(1, 1), (126, 30), (1, 97), (1, 1), (169, 168), (1, 2), (1, 1)]
        assert torch.equal(attend(ours, *given, chunks), whole)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize(("spec", "normed"), CASES[:2])
def test_the_rows_of_drafts_get_the_bits_of_a_prefill(spec, normed, threads, monkeypatch):
    """One run is longer than a task takes, and both cross the end of a span."""
    _, ours, inputs, widths = caches(spec, normed, BEST)
    whole = attend(ours, inputs, widths, [(LENGTH, LENGTH)])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    sequences, positions = [0] * 37 + [1] * 6, [*range(240, 277), *range(126, 131), 200]
    step = paged_step(tuple(Prefill(1, at + 1) for at in positions), len(positions), TABLES[sequences], 64)
    assert step.depths.tolist() == [*range(37), *range(5), 0]
    assert torch.equal(ours(*inputs[sequences, positions].split(widths, 1), step), whole[sequences, positions])


@pytest.mark.parametrize(("spec", "normed"), CASES[:2])
def test_what_a_broken_request_left_in_its_pages_harms_no_other(spec, normed):
    _, ours, inputs, widths = caches(spec, normed, BEST)
    chunks = [(5, 70), (1, 1), (70, 5)]
    expected = attend(ours, inputs, widths, chunks)
    assert attend(ours, inputs * torch.nan, widths, [(LENGTH, LENGTH)]).isnan().all()
    assert torch.equal(attend(ours, inputs, widths, chunks), expected)


def test_values_beyond_fp16_saturate():
    _, ours, inputs, widths = caches(*CASES[0], BEST)
    inputs[..., -widths[2] :] = -1e9
    torch.testing.assert_close(attend(ours, inputs, widths, [(3, 3)]), torch.full((2, 3, widths[0]), -65504.0))
