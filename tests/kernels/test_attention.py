"""Paged attention in every backend, against the textbook formula and ExLlamaV3's cache codec."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from kodkod.kernels.checks import dense
from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.gpu import attention
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.ops.attention import AttentionSpec, Prefill, Rotary, paged_step
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.reference import sdpa
from kodkod.kernels.reference.backend import reference_backend
from kodkod.kernels.reference.sdpa import causal_bias
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.vectors import VECTORS, relative_error

pytestmark = WIDE
TUNING = Tuning(direct_rows=8)  # so that short steps take the path of long ones too
BACKENDS = ["tuned", "portable", "reference"]


def backend(backend_name, card=None):
    return (
        reference_backend(torch.float16)
        if backend_name == "reference"
        else triton_backend(backend_name, card or target(TUNING))
    )


def spec_of(heads=2, kv_heads=1, head_dim=128, window=None, bits=(4, 4), page_size=32):
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, window, *bits, page_size)


def unturned(spec, pages, backend_name, card=None):
    """Attention whose positions turn nothing."""
    angles = torch.zeros(256, spec.head_dim // 2, device=DEVICE)
    return backend(backend_name, card).attention(spec, pages, Rotary(angles.cos(), angles.sin()), None)


def run(attend, spec, q, k, v, span, table, decodes=0):
    rows = slice(span.length - span.count, span.length)
    step = paged_step((span,), decodes, torch.tensor([table], dtype=torch.int32, device=DEVICE), spec.page_size)
    return attend(*(x[rows].flatten(1).to(DEVICE) for x in (q, k, v)), step)


def textbook(spec, q, k, v):
    k, v = (x.double().repeat_interleave(spec.heads // spec.kv_heads, dim=1) for x in (k, v))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * spec.scale
    scores[:, (age < 0) | (age >= (spec.window or len(q)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


def random_inputs(spec, tokens):
    torch.manual_seed(0)
    return [torch.randn(tokens, n, spec.head_dim).half() for n in (spec.heads, spec.kv_heads, spec.kv_heads)]


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(bits=(16, 16)),
        spec_of(heads=10, head_dim=64, bits=(16, 16), window=37),
        pytest.param(spec_of(heads=6, kv_heads=2, head_dim=80, bits=(16, 16), page_size=64), marks=pytest.mark.slow),
        pytest.param(spec_of(head_dim=256, bits=(16, 16), window=5), marks=pytest.mark.slow),
    ],
    ids=lambda spec: f"{spec.heads}x{spec.head_dim}",
)
def test_chunks_and_decodes_give_the_textbook_result(backend_name, spec):
    q, k, v = random_inputs(spec, 71)
    expected = textbook(spec, q, k, v)
    attend = unturned(spec, 4, backend_name, dataclasses.replace(target(TUNING), multiprocessors=1))
    for span, decodes in [(Prefill(1, 1), 1), (Prefill(63, 64), 0), (Prefill(1, 65), 1), (Prefill(5, 70), 0)]:
        got = run(attend, spec, q, k, v, span, [3, 1, 2], decodes)
        assert relative_error(got, expected[span.length - span.count : span.length]) < 2e-3


@pytest.mark.parametrize(
    ("backend_name", "decodes"),  # the Triton backends share their prefill
    [slow_if_virtual("tuned", 0), ("portable", 0), ("reference", 0), *((backend_name, 1) for backend_name in BACKENDS)],
)
@pytest.mark.parametrize("bits", [3, 4, 6, 8, *map(slow_if_virtual, (2, 5, 7))])
def test_codes_are_exllamav3s(backend_name, decodes, bits):
    """A token that sees only itself returns its value as the cache holds it."""
    vectors = load_file(VECTORS / "exl3/kv_cache.safetensors")
    spec = spec_of(heads=4, kv_heads=4, bits=(bits, bits))
    x = vectors["x"].half()[None]
    got = run(unturned(spec, 1, backend_name), spec, x, x, x, Prefill(1, 1), [0], decodes)
    assert relative_error(got.view(4, 128), vectors[f"b{bits}.expected"]) < 1e-3


@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize(
    ("bits", "head_dim"),
    [((4, 4), 128), ((8, 3), 64)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [((6, 6), 32), ((2, 7), 16), ((5, 2), 96), ((7, 8), 256)]
    ],
)
def test_quantized_decode_matches_the_reference(backend_name, bits, head_dim):
    spec = spec_of(heads=3, head_dim=head_dim, bits=bits)
    inputs = random_inputs(spec, 38)
    results = []
    for attend in (unturned(spec, 3, backend_name), unturned(spec, 3, "reference")):
        first = run(attend, spec, *inputs, Prefill(37, 37), [2, 1])
        results.append((first, run(attend, spec, *inputs, Prefill(1, 38), [2, 1], decodes=1)))
    for got, expected in zip(*results, strict=True):
        assert relative_error(got, expected) < 4e-3


@pytest.mark.parametrize(("backend_name", "capability"), [("tuned", 75), ("portable", 86)])
def test_positions_norms_and_mixed_steps_with_several_kv_tiles_to_a_split(backend_name, capability):
    spec = spec_of(heads=2, kv_heads=1, head_dim=32, page_size=64)
    dense.check_attention(backend(backend_name, OneSplit(capability, 1, TUNING)), spec, True, DEVICE)


class OneSplit(Target):
    warps = 1


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize("bits", [(16, 16), (4, 4)])
def test_a_pages_last_owner_cannot_spoil_the_next(backend_name, bits):
    spec = spec_of(head_dim=32, bits=bits)
    attend, inputs = unturned(spec, 1, backend_name), random_inputs(spec, 3)
    clean = run(attend, spec, *inputs, Prefill(1, 1), [0], decodes=1)
    spoiled = torch.tensor([torch.nan, torch.inf, torch.nan]).half()[:, None, None].expand(3, 1, 32)
    run(attend, spec, inputs[0], spoiled, spoiled, Prefill(3, 3), [0])
    assert torch.equal(run(attend, spec, *inputs, Prefill(1, 1), [0], decodes=1), clean)


@pytest.mark.parametrize("backend_name", BACKENDS)
@pytest.mark.parametrize(("bits", "per_value"), [((16, 16), 16), ((8, 8), 8.5), ((4, 4), 4.5), ((5, 3), 4.5)])
def test_the_cache_is_stored_packed(backend_name, bits, per_value):
    spec = spec_of(heads=4, kv_heads=2, head_dim=64, bits=bits)
    held = sum(x.nbytes for x in vars(unturned(spec, 5, backend_name)).values() if isinstance(x, torch.Tensor))
    assert held == 5 * spec.page_bytes == 5 * 32 * 2 * 2 * 64 * per_value / 8


@pytest.mark.parametrize("tokens", [33, 65, 129])
def test_a_query_that_is_alone_in_its_last_block_has_its_own_window(tokens):
    """torch's memory-efficient attention gave it the first query's mask, when the heads shared keys by stride 0."""
    spec = spec_of(heads=4, head_dim=64, bits=(16, 16), window=16)
    inputs = random_inputs(spec, tokens)
    got = sdpa.attend_span(spec, *(x.to(DEVICE) for x in inputs))
    assert relative_error(got[-1].flatten(), textbook(spec, *inputs)[-1]) < 2e-3


@pytest.mark.gpu(virtual=True)
@pytest.mark.parametrize("head_dim", [64, pytest.param(256, marks=pytest.mark.slow)])
def test_the_check_at_load_sees_that_fault(monkeypatch, head_dim):
    spec = spec_of(head_dim=head_dim, bits=(16, 16), window=4096)
    dense.check_attention(backend("tuned"), spec, False, DEVICE)
    monkeypatch.setattr(
        sdpa, "_attend_visible", lambda *tensors: F.scaled_dot_product_attention(*tensors[:4], scale=tensors[4])
    )
    with pytest.raises(Disagreement):
        dense.check_attention(backend("tuned"), spec, False, DEVICE)


def test_a_later_chunks_bias_is_causal_and_takes_no_memory():
    spec = spec_of(kv_heads=2, head_dim=32)
    inputs = random_inputs(spec, 20)
    q, k, v = (x.transpose(0, 1)[None].to(DEVICE) for x in inputs)
    got = F.scaled_dot_product_attention(q[:, :, -6:], k, v, causal_bias(6, 20))
    assert relative_error(got[0].transpose(0, 1).flatten(1), textbook(spec, *inputs)[-6:]) < 2e-3
    assert causal_bias(8192, 1 << 20).untyped_storage().nbytes() == 0


def test_a_long_prompt_is_unpacked_into_few_sizes_of_block(monkeypatch):
    """torch keeps a freed block of each size."""
    spec, pages, sizes = spec_of(head_dim=32, bits=(16, 16)), 100, set()
    attend, inputs = unturned(spec, pages, "tuned"), random_inputs(spec, 32 * pages)
    monkeypatch.setattr(attention, "launch", lambda *_, **__: None)
    monkeypatch.setattr(attention, "attend_span", lambda _, q, k, v: sizes.add(k.untyped_storage().nbytes()) or q)
    for length in range(64, 32 * pages + 1, 64):
        run(attend, spec, *inputs, Prefill(64, length), list(range(pages)))
    assert max(sizes) == pages * spec.page_bytes and sum(sizes) < 3 * max(sizes)
