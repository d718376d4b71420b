"""Attention's candidates, its sinks, and steps whose prefills are read on the device."""

from dataclasses import replace

import pytest
import torch

from benchmarks.ahead_of_time import target_of
from kodkod.engine.runner.graphs import recorder_for
from kodkod.kernels.checks import dense
from kodkod.kernels.checks.random_weights import LayerWeights, RandomBlock, mixed, random_calibration, trellis
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.gpu import attention
from kodkod.kernels.gpu.attention import TritonAttention, Ways
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.portable import prefill
from kodkod.kernels.gpu.portable.kv_cache import CacheLayout
from kodkod.kernels.gpu.tuned import fused_decode
from kodkod.kernels.gpu.tuned.fused_decode import FusedDecode
from kodkod.kernels.ops.attention import FEW_TERMS, AttentionSpec, PagedStep, Prefill, Rotary, paged_step
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.reference.attention import ReferenceAttention
from tests.kernels.compiling.test_ahead_of_time import output_of
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, marked, slow_if_virtual, target, unlaunched
from tests.vectors import VECTORS, relative_error

CPU = torch.device("cpu")
SPEC = AttentionSpec(3, 1, 64, 0.125, None, 4, 4, 64, sinks=True)
STANDARD, BOTH = Ways(), Ways(packed=True, fused=(range(1, 65),))
PAGES = 12  # for each sequence


def rotary_of(spec, device):
    angles = torch.outer(torch.arange(PAGES * 64), torch.linspace(0, 1, spec.head_dim // 2))
    return Rotary(1.1 * angles.cos().to(device), 1.1 * angles.sin().to(device))


class Pair:
    """A Triton cache and the reference, with pages for three sequences beside the spare page 0."""

    def __init__(self, spec, ways, multiprocessors=82, tuned=True):
        self.spec, self.generator, pages = spec, torch.Generator().manual_seed(0), 3 * PAGES + 1
        card = replace(target(Tuning()), multiprocessors=multiprocessors)
        self.cache = TritonAttention(spec, pages, rotary_of(spec, DEVICE), None, card, tuned=tuned, ways=ways)
        self.reference = ReferenceAttention(spec, pages, rotary_of(spec, CPU), None)
        self.tables = torch.cat([torch.arange(3 * PAGES, 0, -1).view(-1, 3).T, torch.zeros(1, PAGES)]).int()
        if spec.term_counts:
            self.reference.calibration = random_calibration(spec, spec.term_counts[-1], self.generator)
            self.cache.calibration = self.reference.calibration.to(DEVICE)
        if spec.sinks:
            self.cache.sinks.copy_(self.reference.sinks.normal_(4, 1, generator=self.generator))

    def inputs(self, rows):
        heads = self.spec.heads, self.spec.kv_heads, self.spec.kv_heads
        return [torch.randn(rows, n * self.spec.head_dim, generator=self.generator).half() for n in heads]

    def step(self, spans, decodes, device):
        """A span is its sequence, its count of tokens and its length. Sequence 3 has only the spare page."""
        tables = self.tables[[sequence for sequence, *_ in spans]].to(device)
        return paged_step(tuple(Prefill(*sizes) for _, *sizes in spans), decodes, tables, 64)

    def check(self, spans, decodes=0, compared=None):
        inputs = self.inputs(sum(count for _, count, _ in spans))
        expected = self.reference(*inputs, self.step(spans, decodes, CPU))
        got = self.cache(*(x.to(DEVICE) for x in inputs), self.step(spans, decodes, DEVICE))
        assert_rows_close(got[:compared], expected[:compared])


def assert_rows_close(got, expected):
    errors = (got.cpu().float() - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.median() < 0.004 and errors.max() < 0.03  # a value on an edge may take either code


def launches_of(monkeypatch):
    launched = []
    for module in (attention, prefill, fused_decode):

        def launch(kernel, grid, *arguments, original=module.launch, **options):
            launched.append((kernel.fn.__name__, grid))
            original(kernel, grid, *arguments, **options)

        monkeypatch.setattr(module, "launch", launch)
    return launched


@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_references_sink_is_a_score_without_a_value(cap):
    spec = replace(SPEC, heads=4, kv_heads=2, window=50, key_bits=16, value_bits=16, softcap=cap)
    angles, tables = torch.zeros(70, 32), torch.tensor([[1, 0]], dtype=torch.int32)
    cache = ReferenceAttention(spec, 2, Rotary(angles.cos(), angles.sin()), None)
    cache.sinks.copy_(torch.tensor([-3.0, 1, 3, 6]))
    q, k, v = (
        torch.randn(70, n, 64, generator=torch.Generator().manual_seed(i)).half() for i, n in enumerate((4, 2, 2))
    )
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double().repeat_interleave(2, 1)) * spec.scale
    scores = scores if cap is None else cap * (scores / cap).tanh()
    age = torch.arange(70)[:, None] - torch.arange(70)
    scores[:, (age < 0) | (age >= 50)] = -torch.inf
    weights = torch.cat([scores, cache.sinks[:, None, None].expand(4, 70, 1)], 2).softmax(2)[..., :-1]
    expected = torch.einsum("hqk,khd->qhd", weights, v.double().repeat_interleave(2, 1)).flatten(1)
    for rows, decodes in ((slice(0, 69), 0), (slice(69, 70), 1)):
        step = paged_step((Prefill(rows.stop - rows.start, rows.stop),), decodes, tables, 64)
        assert relative_error(cache(*(x[rows].flatten(1) for x in (q, k, v)), step), expected[rows]) < 2e-3


@marked(WIDE)
@pytest.mark.parametrize(
    ("spec", "ways"),
    [
        pytest.param(SPEC, BOTH, id="candidates"),
        pytest.param(SPEC, STANDARD, id="standard"),
        slow_if_virtual(AttentionSpec(12, 2, 256, 1 / 16, None, 8, 3, 64, halved=32), BOTH),
        slow_if_virtual(AttentionSpec(10, 1, 128, 0.1, 300, 5, 6, 64, key_bias=True, sinks=True), BOTH),
        slow_if_virtual(AttentionSpec(2, 2, 96, 0.2, 3, 16, 16, 64, softcap=1.5, sinks=True), BOTH),
        slow_if_virtual(AttentionSpec(2, 1, 80, 0.1, 40, 2, 7, 64), Ways(packed=True)),
        slow_if_virtual(AttentionSpec(10, 1, 512, 0.05, None, 4, 5, 64, value_eps=0.5), STANDARD),
        slow_if_virtual(AttentionSpec(2, 1, 384, 0.05, 100, 16, 16, 64), STANDARD),
    ],
)
def test_prompts_drafts_and_spare_rows_match_the_reference(spec, ways):
    pair = Pair(spec, ways)
    pair.check([(0, 560, 560), (1, 29, 29)])
    pair.check([(1, 1, 30), (0, 14, 574), (2, 1, 1)], decodes=1)  # the short prompt's context is split
    drafts = [*((0, 1, length) for length in range(575, 579)), *((1, 1, length) for length in range(31, 71))]
    pair.check([*drafts, (2, 1, 2)], decodes=45)  # over a page's end, and over three KV tiles
    spare = [(3, 1, 1)] * (2 if ways.fused else 1)  # which differ, so that two writers would be a race
    pair.check([(0, 1, 579), (1, 1, 34), (2, 1, 3), *spare], decodes=3 + len(spare), compared=3)
    pair.check([(0, 2, 581), (1, 2, 36)])  # reads what the decodes stored


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize(("tuned", "ways", "dim"), [(True, BOTH, 64), (True, STANDARD, 64), (False, STANDARD, 512)])
def test_keys_may_serve_as_normed_values_and_a_later_layer_may_read_them(tuned, ways, dim):
    def attention(*state):
        return TritonAttention(*state, target(Tuning()), tuned=tuned, ways=ways)

    spec = AttentionSpec(2, 1, dim, dim**-0.5, 50, 8, 8, 64, projected=2, value_eps=0.5, lends=True)
    dense.check_attention(replace(triton_backend("tuned", target()), attention=attention), spec, True, DEVICE)


@marked(WIDE)
def test_splits_are_merged_alike_every_time_in_one_launch(monkeypatch):
    pair = Pair(SPEC, BOTH)
    pair.check([(0, 600, 600)])
    launched = launches_of(monkeypatch)
    for count, decodes, kernels in ((1, 1, ["fused_decode"]), (9, 0, ["append_tokens", "attend_pages"])):
        inputs, step = [x.to(DEVICE) for x in pair.inputs(count)], pair.step([(0, count, 600 + count)], decodes, DEVICE)
        launched.clear()
        first = pair.cache(*inputs, step)
        assert [name for name, _ in launched] == kernels and launched[-1][1][2] > 1
        assert all(torch.equal(pair.cache(*inputs, step), first) for _ in range(2))


@marked(WIDE)
def test_one_graph_serves_any_prompts_that_fit():
    pair, rows, places = Pair(SPEC, STANDARD), 48, 3
    pair.check([(0, 540, 540)])
    positions, slots, lengths, bounds = (torch.zeros(n, dtype=torch.int32, device=DEVICE) for n in (rows, rows, 4, 4))
    step = PagedStep(positions, slots, lengths.new_zeros(4, PAGES), lengths.fill_(1), 1, (), bounds=bounds.fill_(1))
    given = [x.to(DEVICE) for x in pair.inputs(rows)]
    result = torch.empty_like(given[0])
    assert pair.cache.reads_bounds
    replay = recorder_for(DEVICE).capture(lambda: result.copy_(pair.cache(*given, step)))
    for spans in (
        [(3, 1, 1), (1, 22, 22), (0, 24, 564), (2, 1, 1)],
        [(1, 1, 23), (0, 3, 567)],
        [(0, 1, 568), (2, 47, 48)],
    ):
        host, inputs = pair.step(spans, 1, CPU), pair.inputs(rows)
        filled, ends = len(host.slots), torch.tensor([count for _, count, _ in spans]).cumsum(0).tolist()
        for name in ("positions", "slots", "tables", "lengths"):
            getattr(step, name).zero_()[: len(getattr(host, name))] = getattr(host, name).to(DEVICE)
        bounds.copy_(torch.tensor(ends + ends[-1:] * (1 + places - len(ends))))
        for place, x in zip(given, inputs, strict=True):
            place.copy_(x)
        replay()
        assert_rows_close(result[:filled], pair.reference(*(x[:filled] for x in inputs), host))
        assert not result[filled:].any()


def test_turing_says_that_it_reads_no_bounds():
    with unlaunched():
        assert not triton_backend("tuned", target_of(75)).attention(SPEC, 1, rotary_of(SPEC, CPU), None).reads_bounds


def pinned(*names):
    return replace(target(Tuning()), chooser=Chooser(DEVICE, names))


@marked(WIDE)
def test_the_candidates_pass_their_contests_and_the_self_check(monkeypatch):
    monkeypatch.setattr("kodkod.kernels.choice.trials._CONTEXT", 512)
    backend = triton_backend("tuned", pinned("packed-prefill", "fused-attention"))
    assert backend.attention(SPEC, 1, rotary_of(SPEC, DEVICE), None)._ways.packed
    launched = launches_of(monkeypatch)
    dense.check_attention(backend, SPEC, False, DEVICE)
    assert {"attend_pages", "fused_decode"} <= dict(launched).keys() and "gather_kv_tiles" not in dict(launched)


@marked(WIDE)
@pytest.mark.parametrize(("name", "module"), [("packed-prefill", prefill), ("fused-attention", fused_decode)])
def test_a_wrong_candidate_fails_its_contest(monkeypatch, name, module):
    launch = module.launch
    monkeypatch.setattr(
        module, "launch", lambda *given, **options: launch(given[0], given[1], given[2] // 2, *given[3:], **options)
    )
    with pytest.raises(ArithmeticError, match="is off by"):
        triton_backend("tuned", pinned(name)).attention(SPEC, 1, rotary_of(SPEC, DEVICE), None)


@marked(WIDE)
@pytest.mark.parametrize(("name", "module"), [("packed-prefill", prefill), ("fused-attention", fused_decode)])
def test_a_candidate_that_merges_splits_wrongly_fails_its_contest(monkeypatch, name, module):
    """Its result is spoiled only where a launch has stored a second split, as it does on a long context alone."""
    monkeypatch.setattr("kodkod.kernels.choice.trials._CONTEXT", 512)
    launch = module.launch

    def spoiling(kernel, grid, *arguments, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        logs = (given["logs"] if module is prefill else given["scratch"].logs[:, 1:]).zero_()
        launch(kernel, grid, *arguments, **options)
        if logs.any():
            (given["out"] if module is prefill else given["input_buffers"][0].out).mul_(0.5)

    monkeypatch.setattr(module, "launch", spoiling)
    with pytest.raises(ArithmeticError, match="is off by"):
        triton_backend("tuned", replace(pinned(name), multiprocessors=82)).attention(
            SPEC, 1, rotary_of(SPEC, DEVICE), None
        )


@marked(WIDE)
@pytest.mark.parametrize("rows", [range(1, 17), range(17, 65)], ids=str)
def test_the_self_check_meets_a_fused_decode_whichever_rows_it_won(monkeypatch, rows):
    """Its contest has no key means, so only the self-check holds those to the reference."""
    monkeypatch.setattr(TritonAttention, "_choose", lambda *_: Ways(fused=(rows,)))
    launched = launches_of(monkeypatch)
    dense.check_attention(triton_backend("tuned", target(Tuning())), SPEC, False, DEVICE)
    assert "fused_decode" in dict(launched)


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize("make", [mixed((4, 1, 32)), lambda *shape: trellis("mul1", 4, *shape)], ids=["exl2", "exl3"])
def test_a_fused_decode_reads_one_product_and_feeds_the_next(monkeypatch, make):
    """Two KV heads' outputs share a Hadamard block, and the last block is half empty."""
    torch.manual_seed(0)
    monkeypatch.setattr(TritonAttention, "_choose", lambda *_: BOTH)
    weights = LayerWeights.random(make, AttentionSpec(3, 3, 64, 0.125, None, 8, 8, 64), 128, 128, normed=True)
    dense.check_layer(triton_backend("tuned", target(Tuning())), weights, DEVICE, (3,), repeats=1)


@pytest.mark.parametrize(("rows", "make"), [(1, lambda *shape: trellis("mul1", 4, *shape)), (32, mixed((4, 1, 32)))])
def test_a_fused_layer_decodes_in_five_launches(rows, make):
    weights = LayerWeights.random(make, AttentionSpec(4, 2, 64, 0.125, None, 4, 4, 64), 128, 128)
    with unlaunched() as launches, pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonAttention, "_choose", lambda *_: BOTH)
        block = RandomBlock(weights, triton_backend("tuned", target_of(86)), 2, CPU)
        launches.clear()
        block(torch.zeros(rows, 128), dense.synthetic_step(rows, 0, 64, CPU))
    first_norm, *layer = (launch.name for launch in launches)
    assert first_norm == "epilogue_rows" and len(layer) == 5 and layer[1] == "fused_decode"


@pytest.mark.parametrize("multiprocessors", [82, 128, 132, 170])
@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("heads", [(32, 8, 128), (24, 4, 256)], ids=["8B", "27B"])
def test_a_fused_decode_loads_the_multiprocessors_evenly(heads, bits, multiprocessors):
    spec = AttentionSpec(*heads, 0.1, None, bits, bits, 64)
    fused = FusedDecode(spec, replace(target_of(86), multiprocessors=multiprocessors), 1, CPU)
    splits = fused.splits(CacheLayout.of(spec, FEW_TERMS), 1)
    for tiles in (1024, 3125, 4096):  # 32,768 tokens and more
        share = -(-tiles // splits)
        programs = spec.kv_heads * -(-tiles // share)
        assert -(-programs // multiprocessors) * share <= 1.15 * spec.kv_heads * tiles / multiprocessors


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 6])
def test_any_mix_of_chosen_ways_is_compiled_at_load(seed):
    assert output_of("tests.kernels.compiling.late_attention", VECTORS / "exl3/tiny-llama", str(seed)).split() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "generation",
    [pytest.param(card, marks=pytest.mark.gpu(cards=card, virtual=True)) for card in ("2080ti", "h100", "5090")],
)
def test_the_candidates_on_other_generations(generation):
    """Hopper's matrix instructions read shared memory, in a layout that depends on the head."""
    spec = replace(SPEC, head_dim=256) if generation == "h100" else SPEC
    pair = Pair(spec, BOTH._replace(packed=generation != "2080ti"))
    pair.check([(0, 540, 540)])
    pair.check([(0, 1, 541), (0, 1, 542)], decodes=2)
    pair.check([(0, 5, 547)])
