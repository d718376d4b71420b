"""Holds the reference backend, which rests on torch's libraries for the device, and the CPU kernels to float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.checks.comparison import Disagreement
from kodkod.kernels.checks.random_weights import grouped, trellis
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import AttentionSpec, Prefill, Rotary, paged_step
from kodkod.kernels.ops.weights import Section, Weights, moved
from kodkod.kernels.reference.dequantize import dequantize


def compare_rows(got: Tensor, expected: Tensor, tolerance: float, what: str = "its result") -> None:
    got, expected = got.cpu().double(), expected.cpu().double()
    error = float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= tolerance:  # so written that NaN fails
        raise Disagreement(f"{what} is off by {error:.1%}")


def _check_linear(weights: Weights, kernels: Kernels) -> None:
    device = kernels.device
    linear, x = kernels.linear(moved(weights, device)), torch.randn(19, weights.in_features).to(kernels.dtype)
    expected = x.double() @ dequantize(weights).double().T + (0 if weights.bias is None else weights.bias)
    tolerance = 1e-2 if kernels.on_cpu_backend else 5e-3  # the CPU backend rounds inputs to 8 bits
    for rows in (1, 19):
        compare_rows(linear(x[:rows].to(device)), expected[:rows], tolerance)


def _check_attention(bits: int, kernels: Kernels) -> None:
    """A prefill over a page boundary and then a decode, with positions that turn nothing."""
    spec, device = AttentionSpec(6, 2, 80, 80**-0.5, None, bits, bits, 64), kernels.device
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


_CHECKS: dict[str, Callable[[Kernels], None]] = {
    "EXL2": lambda kernels: _check_linear(grouped((Section(5, 96, 32), Section(4, 224, 128)), 160), kernels),
    "GPTQ": lambda kernels: _check_linear(grouped((Section(4, 320, 128),), 160, 1), kernels),
    "EXL3": lambda kernels: _check_linear(trellis("mul1", 3.5, 384, 256), kernels),
    "attention FP16": lambda kernels: _check_attention(16, kernels),
    "attention Q8": lambda kernels: _check_attention(8, kernels),
}


def _check(name: str, choice: str, device: torch.device) -> None:
    kernels = Kernels(device, choice)
    if choice == "auto" and not kernels.on_cpu_backend:
        raise Disagreement("numba cannot be imported")
    _CHECKS[name](kernels)


CHECKS: dict[str, Callable[[torch.device], None]] = {name: partial(_check, name, "reference") for name in _CHECKS}
CPU_CHECKS: dict[str, Callable[[torch.device], None]] = {name: partial(_check, name, "auto") for name in _CHECKS}
