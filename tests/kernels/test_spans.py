"""The work that a tuned product gives each multiprocessor, counted from its launch. Nothing runs."""

import heapq
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kodkod.kernels.gpu.fusion.expert_stacks import Packing
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned import grouped, split_k, trellis
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.weights import Section

# The depth and the widths of each product, with the head last. The 27B's queries have gates beside them.
LLAMA_8B = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,)), (4096, (128256,))]
QWEN_27B = [(5120, (12288, 1024, 1024)), (5120, (10240, 6144)), (6144, (5120,)), (5120, (17408, 17408))]
QWEN_27B += [(17408, (5120,)), (5120, (248320,))]
NOTHING = torch.zeros(0, dtype=torch.int32)


def programs(way, codebook, depth, widths, multiprocessors, rows):
    """The rows of a strip that each program takes, in the order in which they start."""
    target = Target(86, multiprocessors, chooser=SimpleNamespace(choose=lambda *_: way))
    facts = {"depth": depth, "codebook": codebook, "pair_bits": 8, "tiles": NOTHING}
    weights = [SimpleNamespace(strips=n // 64, **facts) for n in widths]
    packing = Packing("EXL2", depth, 0, depth, 0, sections=(Section(4, depth, 32),))
    module, launch = trellis if codebook else grouped, mock.Mock()
    with (
        mock.patch.object(trellis, "repack", lambda matrix: NOTHING.view(matrix.strips, 0)),
        mock.patch.object(grouped, "repack_grouped", lambda matrix: (NOTHING.view(matrix.strips, 0),)),
        mock.patch.object(Packing, "of", lambda matrix: packing),
        mock.patch.object(module, "launch", launch),
    ):
        product = (trellis.TunedTrellis if codebook else grouped.TunedGrouped)(weights, target)
        sums = torch.empty(product.splits(rows), rows, sum(widths), device="meta")
        product.multiply([InputBuffer(NOTHING, depth)] * len(widths), sums, None)
    assert sums.nbytes <= Costs().product_bytes(depth, widths, rows)
    (kernel, (_, strips, splits), *values), options = launch.call_args
    given, step = dict(zip(kernel.arg_names, values, strict=False)), 128 if options.get("FORM") == 2 else 64
    lengths, covered = [], 0
    for split in range(splits):
        with mock.patch.object(split_k, "tl", SimpleNamespace(program_id={2: split}.get, minimum=min)):
            start, end = split_k.own_span.fn(given["span_size"], given["longer_spans"], step)
        assert start == covered < end
        covered = min(end, depth)
        lengths += [covered - start] * strips
    assert (covered, 64 * strips) == (depth, sum(widths))
    return lengths


def imbalance(lengths, multiprocessors):
    """The busiest multiprocessor over the mean, if programs are dealt out in turn or to whichever has least."""
    loads = [0] * multiprocessors
    for length in lengths:
        heapq.heapreplace(loads, loads[0] + length)
    in_turn = max(sum(lengths[first::multiprocessors]) for first in range(multiprocessors))
    return max(*loads, in_turn) * multiprocessors / sum(lengths)


@pytest.mark.parametrize("multiprocessors", [82, 128, 132, 170])
@pytest.mark.parametrize(("codebook", "rows"), [(None, 1), ("mul1", 1), ("mul1", 16), ("mcg", 1)])
def test_the_busiest_multiprocessor_has_little_more_than_the_mean(codebook, rows, multiprocessors):
    def worst(way):
        launches = (programs(way, codebook, *shape, multiprocessors, rows) for shape in LLAMA_8B + QWEN_27B)
        return max(imbalance(lengths, multiprocessors) for lengths in launches)

    assert worst("equal-spans") <= 1.15 < worst("standard")
