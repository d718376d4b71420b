"""The cases on which each Triton tier is held to the reference. A case raises if the tier is wrong."""

import dataclasses
from collections.abc import Callable

import torch

from kodkod.kernels import selfcheck
from kodkod.kernels.backends import Backend
from kodkod.kernels.paged import AttentionSpec
from kodkod.kernels.synthetic import grouped, trellis
from kodkod.kernels.weights import Codebook, Section, Weights

Case = Callable[[Backend, torch.device], None]


def moved(weights: Weights, device: torch.device) -> Weights:
    tensors = {name: value.to(device) for name, value in vars(weights).items() if isinstance(value, torch.Tensor)}
    return dataclasses.replace(weights, **tensors)  # type: ignore[arg-type]


def _linear(build: Callable[[], Weights], spare_columns: int) -> Case:
    def check(backend: Backend, device: torch.device) -> None:
        weights = build()
        width = weights.out_features - spare_columns
        bias = None if weights.bias is None else weights.bias[:width]
        selfcheck.check_linear(
            backend, moved(dataclasses.replace(weights, out_features=width, bias=bias), device), device
        )

    return check


def _grouped(*sections: tuple[int, int, int], columns: int, spare: int = 0, zero_offset: int | None = None) -> Case:
    """A section is (bits, rows, group size). The last `spare` columns are padding."""
    return _linear(lambda: grouped(tuple(Section(*section) for section in sections), columns, zero_offset), spare)


def _trellis(codebook: Codebook, rate: float, depth: int, columns: int, spare: int = 0) -> Case:
    return _linear(
        lambda: dataclasses.replace(trellis(codebook, rate, depth, columns), in_features=depth - spare), spare
    )


def _attention(heads: int, kv_heads: int, width: int, bits: tuple[int, int], window: int | None, normed: bool) -> Case:
    spec = AttentionSpec(heads, kv_heads, width, width**-0.5, window, *bits, 64)
    return lambda backend, device: selfcheck.check_attention(backend, spec, normed, device)


CASES: dict[str, Case] = {
    "attention Q4, 32/8 heads of 128": _attention(32, 8, 128, (4, 4), None, False),
    "attention FP16, 8/8 heads of 128": _attention(8, 8, 128, (16, 16), None, False),
    "attention Q8, 4/2 heads of 256, norms": _attention(4, 2, 256, (8, 8), None, True),
    "attention 5,3, 9/3 heads of 80, window": _attention(9, 3, 80, (5, 3), 37, True),
    "attention Q6, 2/1 heads of 32": _attention(2, 1, 32, (6, 6), None, False),
    "EXL2 4-bit, 4096x1024": _grouped((4, 4096, 128), columns=1024),
    "EXL2 8/6/5-bit, 608x199": _grouped((8, 32, 32), (6, 224, 128), (5, 352, 64), columns=224, spare=25),
    "EXL2 3/2-bit, 160x96": _grouped((3, 96, 64), (2, 64, 32), columns=96),
    "GPTQ, 1056x352": _grouped((4, 1056, 128), columns=352, zero_offset=1),
    "EXL3 mul1 4-bit, 4096x1024": _trellis("mul1", 4, 4096, 1024),
    "EXL3 mul1 2.5-bit, 352x608": _trellis("mul1", 2.5, 384, 640, spare=32),
    "EXL3 mul1 3-bit, 128x128": _trellis("mul1", 3, 128, 128),
    "EXL3 mcg 6-bit, 1152x384": _trellis("mcg", 6, 1152, 384),
    "EXL3 3inst 5-bit, 640x128": _trellis("3inst", 5, 640, 128),
    "RMSNorm, 4096": lambda backend, device: selfcheck.check_add_norm(backend, 4096, device),
    "RMSNorm, 1100": lambda backend, device: selfcheck.check_add_norm(backend, 1100, device),
    "SwiGLU, 1100": lambda backend, device: selfcheck.check_swiglu(backend, 1100, device),
}

QUICK = ("attention Q6, 2/1 heads of 32", "EXL2 3/2-bit, 160x96", "EXL3 mul1 3-bit, 128x128", "RMSNorm, 1100")
"""Those that the interpreter runs where there is no GPU."""
