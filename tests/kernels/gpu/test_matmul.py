"""The Triton products, against the layers that ExLlama's own routines computed."""

import dataclasses

import pytest
import torch

from kodkod.kernels.gpu.backend import packed_matrices
from kodkod.kernels.gpu.linear import PackedProjection
from kodkod.kernels.ops.projection import OnlyMatrix
from kodkod.kernels.ops.weights import TILE_WEIGHTS
from tests.kernels.device import DEVICE, WIDE, slow_if_virtual, target
from tests.vectors import LAYERS, Vector, relative_error

pytestmark = WIDE
backends = pytest.mark.parametrize("backend_name", ["tuned", "portable"])
SAMPLE = ["exl2/mix_6_5_bias", "gptq/v2_g32_actorder_bias", "exl3/mul1_k2p5", "exl3/mcg_k3"]
DISTINCT = [name for name in LAYERS if "3inst" not in name or "3inst_k3" in name]  # it is mcg with other constants


def every_layer(**quick):
    """Takes each backend's layers for CI."""
    cases = [(t, name) if name in names else slow_if_virtual(t, name) for t, names in quick.items() for name in LAYERS]
    return pytest.mark.parametrize(("backend_name", "name"), cases)


def build(backend_name, vector, folder, card=None, tile_weights=TILE_WEIGHTS):
    weights, card = [vector.stored(folder).read(DEVICE)], card or target()
    return OnlyMatrix(
        PackedProjection(weights, packed_matrices(weights, card, tuned=backend_name == "tuned"), card, tile_weights)
    )


def check(linear, vector, rows):
    x, expected, tolerance = vector.product(rows)
    got = linear(x.to(DEVICE))
    assert (got.shape, got.dtype) == (expected.shape, torch.float16)
    assert max(relative_error(*pair) for pair in zip(got, expected, strict=True)) < tolerance


@every_layer(tuned=DISTINCT, portable=SAMPLE)  # the portable product decodes with the code that expands
def test_every_layer_multiplies(backend_name, name, tmp_path):
    vector = Vector.open(name)
    check(build(backend_name, vector, tmp_path), vector, rows=3)


@every_layer(tuned=DISTINCT, portable=DISTINCT[::2])
def test_every_layer_expands_to_the_bit(backend_name, name, tmp_path):
    vector = Vector.open(name)
    weights = vector.stored(tmp_path).read(DEVICE)
    matrices = packed_matrices([weights], target(), tuned=backend_name == "tuned")
    plain = torch.full((matrices.columns[0], weights.depth), torch.nan, dtype=torch.float16, device=DEVICE)
    matrices.expand(0, 0, plain)
    if "expected_inner" in vector.tensors:
        assert torch.equal(plain.T.cpu(), vector.tensors["expected_inner"])
        return
    expected = vector.tensors["expected_weight"]
    order = weights.order.long().cpu()
    assert sorted(order[order >= 0].tolist()) == list(range(expected.shape[1]))
    assert torch.equal(plain.cpu()[: len(expected), order >= 0], expected[:, order[order >= 0]])
    assert plain.isfinite().all()  # padding meets zeros, which would not cancel a NaN


@backends
@pytest.mark.parametrize("name", [*SAMPLE[::2], *map(slow_if_virtual, SAMPLE[1::2])])
@pytest.mark.parametrize("rows", [1, 4, 8, 19])
def test_row_counts(backend_name, name, rows, tmp_path):
    vector = Vector.open(name)
    check(build(backend_name, vector, tmp_path), vector, rows)


@backends
@pytest.mark.parametrize("name", [*SAMPLE[:2], "exl3/mul1_k4_in256_out384_bias"])
def test_prefill_in_several_tiles(backend_name, name, tmp_path):
    vector = Vector.open(name)
    check(build(backend_name, vector, tmp_path, tile_weights=1), vector, target().tuning.direct_rows + 1)


@backends
@pytest.mark.parametrize("name", SAMPLE)
def test_no_rows(backend_name, name, tmp_path):
    vector = Vector.open(name)
    x, expected, _ = vector.product(0)
    assert build(backend_name, vector, tmp_path)(x.to(DEVICE)).shape == expected.shape


@pytest.mark.parametrize("name", SAMPLE)
def test_turing_instructions(name, tmp_path):
    vector = Vector.open(name)
    check(build("tuned", vector, tmp_path, dataclasses.replace(target(), capability=75)), vector, rows=3)
