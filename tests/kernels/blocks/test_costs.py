"""The memory and the instructions that block-quantized matrices take on a GPU."""

import itertools

import pytest
import torch

from benchmarks.ahead_of_time import distinct, target_of
from benchmarks.kernel_costs import measure
from kodkod.kernels.checks.random_weights import blocks
from kodkod.kernels.gpu.prefill.rows import largest_weight
from kodkod.kernels.gpu.tuned.grouped import TunedGrouped
from kodkod.kernels.ops.blocks.schemes import SCHEMES
from kodkod.kernels.reference.dequantize import dequantize
from tests.kernels.blocks.memory import held
from tests.kernels.blocks.schemes import EVERY_SCHEME
from tests.kernels.device import unlaunched

FILE_BYTES = {  # of 256 weights, by the ratio that memory may have to them
    1.06: {"Q4_0": 144, "Q4_1": 160, "Q5_0": 176, "Q5_1": 192, "Q8_0": 272, "IQ4_NL": 144, "IQ4_XS": 136}
    | {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "MXFP4": 136, "NVFP4": 144, "FP8": 256},
    1.15: {"IQ1_S": 50, "IQ1_M": 56, "IQ2_XXS": 66, "IQ2_XS": 74, "IQ2_S": 82, "IQ3_XXS": 98, "IQ3_S": 110},
}
CEILINGS = {"q4_k": 2.7, "awq": 2.7, "q6_k": 3.2, "q8_0": 3.2, "iq4_xs": 4, "mxfp4": 4, "nvfp4": 4}


@pytest.mark.parametrize(("name", "most"), [(k, r * v) for r, sizes in FILE_BYTES.items() for k, v in sizes.items()])
def test_a_matrix_is_about_as_large_as_its_file_and_its_plan(name, most):
    weights = blocks(SCHEMES[name])(2048, 64)
    planned = weights.scheme.matrix_bytes(2048, 64, factors=weights.factors is not None)
    assert held(weights) - weights.order.nbytes == planned <= most * 8 * 64


@pytest.mark.parametrize("depth", [96, 576, 960, 2880])
def test_the_plan_is_exact_at_widths_that_are_not_whole_blocks(depth):
    for scheme in EVERY_SCHEME.values():
        weights = blocks(scheme)(depth, 5)
        planned = scheme.matrix_bytes(depth, 5, factors=weights.factors is not None)
        assert held(weights) == planned + 4 * depth, scheme.name


def test_mixes_of_schemes_share_the_kernels_that_expand_them():
    with unlaunched() as launches:
        for names in itertools.combinations(("Q4_K", "Q6_K", "Q8_0"), 2):
            product = TunedGrouped([blocks(SCHEMES[name])(256, 64) for name in names], target_of(86))
            for index in range(2):
                product.expand(index, 0, torch.empty(64, 256, dtype=torch.float16))
    assert [len(each.options["LOOPS"]) for each in distinct(launches, 86) if each.name == "grouped_expand"] == [1] * 3


@pytest.mark.parametrize("name", EVERY_SCHEME)
def test_no_weight_exceeds_the_bound_for_fp16_sums(name):
    weights = blocks(EVERY_SCHEME[name])(96, 8)
    assert dequantize(weights).abs().max() <= largest_weight(weights)


@pytest.mark.wide
@pytest.mark.parametrize("name", CEILINGS)
def test_a_lone_row_stays_under_its_ceiling(name):
    (cost,) = measure([f"{name}-rows1"], target_of(86)).values()
    assert (cost.spill_bytes, cost.late_loads) == (0, 0)
    assert 2 < cost.instructions_per_weight <= CEILINGS[name]
