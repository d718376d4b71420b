"""The kernels of latent attention against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.ahead_of_time import SHARED_BYTES, distinct, target_of
from benchmarks.latent_kernels import MODELS, latent_launches
from kodkod.kernels.checks.latent import RandomLatent, check_latent
from kodkod.kernels.checks.random_weights import mixed, trellis
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.ops.attention import Prefill, paged_step
from kodkod.kernels.ops.latent import LatentSpec
from kodkod.kernels.ops.projection import Identity, Ready
from kodkod.kernels.ops.weights import moved
from kodkod.kernels.reference.backend import reference_backend
from tests.kernels.cpu.isas import every_isa
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, marked, slow_if_virtual, target

CPU = torch.device("cpu")
SMALL = LatentSpec(3, 128, 96, 24, 16, 32, 0.15, True, 4, 64)
ODD = LatentSpec(35, 40, 0, 6, 10, 20, 0.25, False, 16, 64)  # nothing fills a group, and the heads take two blocks
WIDE_VALUES = LatentSpec(2, 96, 32, 8, 8, 40, 0.25, True, 5, 64)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.wide
@every_isa
@pytest.mark.parametrize("spec", [SMALL, slow(ODD), slow(replace(WIDE_VALUES, bits=3))], ids=["small", "odd", "wide"])
def test_the_cpu_kernels_match_the_reference(isa, spec):
    check_latent(cpu_backend(isa), spec, CPU, gains=spec is SMALL)


@pytest.mark.slow
def test_the_cpu_kernels_match_it_at_a_published_size():
    check_latent(cpu_backend(), MODELS["GLM-4.7-Flash"], CPU)


@pytest.mark.parametrize("spec", [slow_if_virtual(ODD), slow_if_virtual(WIDE_VALUES)], ids=["odd", "wide"])
def test_the_triton_kernels_match_the_reference(spec):
    check_latent(triton_backend("tuned", target()), spec, DEVICE, gains=spec is ODD)


class Run:
    """One sequence of random tokens through a layer."""

    def __init__(self, backend, spec, device, length):
        pages, generator = -(-length // 64), torch.Generator().manual_seed(2)
        self.layer, self.query_up, self.then = RandomLatent.of(backend, spec, pages + 1, device, True), None, Identity()
        self.table = torch.arange(pages, 0, -1, dtype=torch.int32, device=device)[None]
        widths = spec.query_rank or spec.heads * spec.query_dim, spec.rank + spec.rotary_dim
        self.entry = [
            torch.randn(length, width, generator=generator).half().to(device, backend.dtype) for width in widths
        ]

    def store(self, end):
        self.layer.cache.store(self._rows(0, end), paged_step((Prefill(end, end),), 0, self.table, 64))

    def prefill(self, start, end):
        return self._run(start, end, paged_step((Prefill(end - start, end),), 0, self.table, 64))

    def decode(self, start, end):
        spans = tuple(Prefill(1, position + 1) for position in range(start, end))
        return self._run(start, end, paged_step(spans, len(spans), self.table.repeat(len(spans), 1), 64))

    def _rows(self, start, end):
        return Ready(tuple(x[start:end] for x in self.entry))

    def _run(self, start, end, step):
        query_up = self.query_up or self.layer.query_up
        return self.layer.cache.between(self._rows(start, end), query_up, step, self.then).values()[0].cpu()


@pytest.mark.wide
def test_a_token_has_the_same_bits_however_the_cpu_takes_it():
    run, before = Run(cpu_backend(), SMALL, CPU, 600), torch.get_num_threads()
    whole = run.prefill(0, 600)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(run.decode(510, 515), whole[510:515])
            assert torch.equal(run.decode(599, 600), whole[599:])
    finally:
        torch.set_num_threads(before)


def assert_rows_near(got, expected, tolerance=0.01):
    assert ((got.float() - expected.float()).abs().amax(1) / expected.float().abs().amax(1)).max() < tolerance


@marked(SLOW_IF_VIRTUAL)
@pytest.mark.parametrize(
    ("backend_name", "make"),
    [("portable", mixed((4, 1, 32))), ("tuned", partial(trellis, "mul1", 4))],
    ids=["exl2", "exl3"],
)
def test_a_draft_gets_the_bits_of_single_tokens_between_packed_products(backend_name, make):
    """The run crosses a KV tile's end, and with it the length at which the context's splits grow."""
    torch.manual_seed(0)
    spec = replace(SMALL, bits=16)
    matrices = make(96, 3 * 40), make(3 * 32, 128)
    card = triton_backend(backend_name, replace(target(), multiprocessors=1))
    runs = Run(card, spec, DEVICE, 131), Run(reference_backend(torch.float16), spec, CPU, 131)
    for run, backend, device in zip(runs, (card, reference_backend(torch.float16)), (DEVICE, CPU), strict=True):
        run.query_up, run.then = (backend.projection([moved(matrix, device)]) for matrix in matrices)
        run.store(125)
    single = torch.cat([runs[0].decode(position, position + 1) for position in range(125, 131)])
    assert torch.equal(runs[0].decode(125, 131), single)
    assert_rows_near(single, runs[1].decode(125, 131))


@pytest.mark.parametrize(
    ("name", "bits", "card"),
    [
        pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.gpu(cards=case[2], virtual=True)])
        for case in [("GLM-4.7-Flash", 16, "3090"), ("Mistral Small 4", 6, "h100"), ("Mistral Small 4", 8, "2080ti")]
    ],
)
def test_decoding_at_a_published_size(name, bits, card):
    """More than 64 splits are merged in the first case."""
    spec, length = replace(MODELS[name], bits=bits), 2100 if bits == 16 else 70
    got, expected = Run(triton_backend("tuned", target()), spec, DEVICE, length), Run(cpu_backend(), spec, CPU, length)
    for run in (got, expected):
        run.store(length - 2)
    assert_rows_near(got.decode(length - 2, length), expected.decode(length - 2, length), 0.01 + 0.5 / 2**bits)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 86])
def test_the_widest_published_layer_fits_a_card(capability):
    launches = latent_launches(target_of(capability), replace(MODELS["GLM-4.7-Flash"], bits=4))
    for launch in distinct(launches, capability):
        assert launch.compile(capability).shared_bytes <= SHARED_BYTES[capability], launch.name
