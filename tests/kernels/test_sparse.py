"""Sparse attention and the operations on streams, in each backend against the reference."""

import pytest
import torch

from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.sparse import check_sparse
from kodkod.kernels.checks.streams import check_streams
from kodkod.kernels.cpu.attention.index import CpuIndex
from kodkod.kernels.cpu.backend import cpu_backend
from kodkod.kernels.gpu.backend import triton_backend
from kodkod.kernels.gpu.sparse import index as triton_index
from kodkod.kernels.ops.attention import AttentionSpec, Prefill, Rotary, paged_step
from kodkod.kernels.ops.sparse import IndexShape, IndexWeights
from tests.kernels.device import DEVICE, slow_if_virtual, target

BACKENDS = pytest.mark.parametrize("name", [pytest.param("cpu", marks=pytest.mark.slow), slow_if_virtual("tuned")])
SMALL = AttentionSpec(2, 1, 32, 0.2, None, 16, 16, 64, halved=4, gated=True)
LAYERS = {
    "published": (
        AttentionSpec(12, 1, 256, 1 / 16, None, 6, 4, 64, halved=32, gated=True),
        IndexShape(4, 128, 32, 4, 512),
    ),
    "odd": (AttentionSpec(34, 2, 40, 0.2, None, 3, 16, 64, key_bias=True, gated=True), IndexShape(3, 44, 20, 1, 9)),
    "blocks of a page": (SMALL, IndexShape(2, 16, 4, 64, 2)),
}


def backend_of(name):
    return (cpu_backend(), torch.device("cpu")) if name == "cpu" else (triton_backend(name, target()), DEVICE)


def new_cache(name, shape, length):
    """With no rotation, and a table that has the pages in reverse."""
    (backend, device), pages = backend_of(name), length // 64 + 1
    rotary = Rotary(*(torch.full((length, 16), value, device=device) for value in (1.0, 0.0)))
    cache = backend.sparse_attention(
        SMALL, pages + 1, rotary, None, IndexWeights(shape, torch.ones(2, shape.dim, device=device), 1e-6)
    )
    return cache, torch.arange(pages, 0, -1, dtype=torch.int32, device=device)[None]


@BACKENDS
@pytest.mark.parametrize("layer", LAYERS)
def test_attention_is_the_references(name, layer):
    backend, device = backend_of(name)
    check_sparse(backend, *LAYERS[layer], True, device)


@BACKENDS
@pytest.mark.parametrize("sizes", [(4, 2560, 320), (3, 72, 8)])
def test_streams_are_the_references(name, sizes):
    backend, device = backend_of(name)
    check_streams(backend, *sizes, device)


@BACKENDS
@pytest.mark.parametrize("levels", [2, 40, 2000])
def test_the_best_of_many_blocks_are_chosen_and_the_earlier_of_equals(name, levels, monkeypatch):
    """The query is the first unit vector, so a key's first entry is its score. A GPU takes two rows at a time."""
    shape, length = IndexShape(1, 16, 4, 4, 512), 20003
    cache, table = new_cache(name, shape, length)
    monkeypatch.setattr(triton_index, "SCORE_BYTES", 4 * 2 * 16 * table.shape[1])
    scores = torch.randint(-levels, levels, (table.shape[1] * 16,), generator=torch.Generator().manual_seed(0))
    cache.index.pages[table[0].long(), 64:, 0] = scores.view(-1, 16).to(cache.index.pages)
    spans = *(Prefill(1, end) for end in (2047, 2052, 9000)), Prefill(5, length)
    step, queries = paged_step(spans, 3, table.repeat(4, 1), 64), torch.eye(16)[[0] * 8].to(cache.index.pages)
    for position, row in zip(step.positions.tolist(), cache.index.choose(queries, step).tolist(), strict=True):
        count, positive = (position + 1) // 4, scores.clamp(min=0).tolist()
        best = sorted(sorted(range(count), key=lambda block, positive=positive: -positive[block])[:512])
        assert row[: len(best) + 1] == [*best, count]


@BACKENDS
def test_a_draft_gets_the_bits_of_its_tokens_one_by_one(name):
    """Its chosen tokens fill three splits, or two spans."""
    shape, generator = IndexShape(2, 16, 4, 4, 36), torch.Generator().manual_seed(0)
    cache, table = new_cache(name, shape, 200)
    inputs = [torch.randn(176, width, generator=generator).to(cache.index.pages) for width in (64, 32, 32, shape.width)]

    def run(first, *spans):
        step = paged_step(spans, len(spans) * (first > 0), table.repeat(len(spans), 1), 64)
        q, k, v, index = (x[first : spans[-1].length] for x in inputs)
        return cache(q, k, v, cache.choosing(index, step)).cpu()

    run(0, Prefill(170, 170))
    together = run(170, *(Prefill(1, end) for end in range(171, 177)))
    assert torch.equal(together, torch.cat([run(end - 1, Prefill(1, end)) for end in range(171, 177)]))


@pytest.mark.slow
def test_the_check_notices_a_wrong_choice(monkeypatch):
    choose = CpuIndex.choose
    monkeypatch.setattr(CpuIndex, "choose", lambda self, queries, step: choose(self, -queries, step))
    with pytest.raises(Disagreement, match="other blocks"):
        check_sparse(cpu_backend(), SMALL, IndexShape(2, 16, 4, 4, 9), True, torch.device("cpu"))
