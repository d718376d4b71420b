"""Parts of the reference layers, against the results that ExLlama's routines gave for the whole."""

import pytest
import torch

from kodkod.engine.formats.cut import Cut, Scattered, listed
from kodkod.engine.formats.projection import load_projection
from kodkod.kernels.dispatch import Kernels
from tests.kernels.device import DEVICE, SLOW_IF_VIRTUAL, WIDE, slow_if_virtual
from tests.vectors import LAYERS, Vector, relative_error

_ON_TRITON = [
    "exl2/mix_5_4_bias",
    "exl3/mul1_k4_in256_out384_bias",
    "gptq/v2_g32_actorder_bias",
    "gptq/v1_no_g_idx_short_last",
]
cases = pytest.mark.parametrize(
    ("name", "backend_name"),
    [(name, "reference") for name in LAYERS if not name.startswith(("exl3/mcg", "exl3/3inst_k")) or "legacy" in name]
    + [pytest.param(name, "tuned", marks=WIDE if name in _ON_TRITON[::2] else SLOW_IF_VIRTUAL) for name in _ON_TRITON]
    + [slow_if_virtual(name, "portable") for name in _ON_TRITON],
)


def product(linear, cut, x, backend_name):
    kernels = Kernels(torch.device("cpu") if backend_name == "reference" else DEVICE, backend_name, self_check=False)
    given = x[:, listed(cut.inputs)].to(kernels.device, kernels.dtype)
    return load_projection([linear.cut(cut)], kernels).start(given).values()[0].float().cpu()


@cases
def test_cut_by_outputs(tmp_path, name, backend_name):
    vector = Vector.open(name)
    linear, (x, expected, tolerance) = vector.stored(tmp_path), vector.product(3)
    inputs, outputs = range(x.shape[1]), expected.shape[1]
    cuts = [range(outputs // 16 * 8), range(outputs // 16 * 8, outputs), range(3, outputs - 5)]
    if linear.format.name != "EXL3":
        picked = torch.randperm(outputs, generator=torch.Generator().manual_seed(0))[: outputs // 2 + 1]
        cuts.append(Scattered(len(picked), lambda: picked))
    for own in cuts:
        assert relative_error(product(linear, Cut(inputs, own), x, backend_name), expected[:, listed(own)]) < tolerance


@cases
def test_cut_by_inputs(tmp_path, name, backend_name):
    vector = Vector.open(name)
    linear, (x, expected, tolerance) = vector.stored(tmp_path), vector.product(3)
    inputs, outputs = x.shape[1], range(expected.shape[1])
    edges = sorted({0, 32, inputs // 64 * 32, inputs})
    shares = list(map(range, edges, edges[1:]))
    if linear.permuted:
        shares = [linear.deal_inputs(list(map(len, shares)), rank) for rank in range(len(shares))]
    total = sum(
        product(linear, Cut(own, outputs, biased=rank == 0), x, backend_name) for rank, own in enumerate(shares)
    )
    assert relative_error(total, expected) < tolerance
