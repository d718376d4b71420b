"""Holds the reference tier, which rests on torch's libraries for the device, to float64 on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from kodkod.kernels.paged import AttentionSpec, Prefill, Rotary
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.selfcheck import Disagreement, paged_step
from kodkod.kernels.synthetic import grouped, moved, trellis
from kodkod.kernels.tiers import Kernels
from kodkod.kernels.weights import Section, Weights


def compare_rows(got: Tensor, expected: Tensor, tolerance: float, what: str = "its result") -> None:
    got, expected = got.cpu().double(), expected.cpu().double()
    error = float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= tolerance:  # so written that NaN fails
        raise Disagreement(f"{what} is off by {error:.1%}")


def _check_linear(weights: Weights, device: torch.device) -> None:
    kernels = Kernels(device, "reference")
    linear, x = kernels.linear(moved(weights, device)), torch.randn(19, weights.in_features).to(kernels.dtype)
    expected = x.double() @ dequantize(weights).double().T + (0 if weights.bias is None else weights.bias)
    for rows in (1, 19):
        compare_rows(linear(x[:rows].to(device)), expected[:rows], 5e-3)


def _check_attention(bits: int, device: torch.device) -> None:
    """A prefill over a page boundary and then a decode, with positions that turn nothing."""
    spec, kernels = AttentionSpec(6, 2, 80, 80**-0.5, None, bits, bits, 64), Kernels(device, "reference")
    q, k, v = (torch.randn(71, heads, 80).to(kernels.dtype) for heads in (6, 2, 2))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k.double().repeat_interleave(3, 1)) * spec.scale
    shares = scores.masked_fill(torch.ones(71, 71).triu(1).bool(), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", shares, v.double().repeat_interleave(3, 1)).flatten(1)
    angles, table = torch.zeros(71, 40, device=device), torch.tensor([[2, 1]], dtype=torch.int32, device=device)
    attend = kernels.attention(spec, 3, Rotary(angles.cos(), angles.sin()), None)
    for span, decodes in ((Prefill(70, 70), 0), (Prefill(1, 71), 1)):
        rows = slice(span.length - span.count, span.length)
        queries, keys, values = (x[rows].flatten(1).to(device) for x in (q, k, v))
        got = attend(queries, keys, values, paged_step((span,), decodes, table, spec.page_size))
        compare_rows(got, expected[rows], 5e-3 + 4 / 2**bits)


CHECKS: dict[str, Callable[[torch.device], None]] = {
    "EXL2": lambda device: _check_linear(grouped((Section(5, 96, 32), Section(4, 224, 128)), 160), device),
    "GPTQ": lambda device: _check_linear(grouped((Section(4, 320, 128),), 160, 1), device),
    "EXL3": lambda device: _check_linear(trellis("mul1", 3.5, 384, 256), device),
    "attention FP16": lambda device: _check_attention(16, device),
    "attention Q8": lambda device: _check_attention(8, device),
}
