"""Block-quantized weights to plain ones, exactly as their schemes define them."""

import functools

import torch
from torch import Tensor

from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import BlockFields, BlockWeights


def decode_fields(fields: BlockFields) -> Tensor:
    """float32 [outputs, depth]."""
    scheme, depth = fields.scheme, fields.depth

    def spread(tensor: Tensor, size: int) -> Tensor:
        return tensor[:, :, None].expand(-1, -1, min(size, depth)).flatten(1)[:, :depth].float()

    def term(scales: Tensor | None, steps: Tensor | None) -> Tensor | float:
        scale = 1.0 if scales is None else spread(scales, scheme.block)
        return scale if steps is None else scale * spread(step_values(scheme, steps), scheme.group)

    values, steps = code_values(scheme, fields.codes), fields.steps
    if fields.signs is not None:
        values = torch.where(fields.signs.bool(), -values, values)
    if steps is not None and scheme.steps == "zero":
        values, steps = values - spread(steps, scheme.group), None
    plain = values * term(fields.scales, steps)
    if scheme.offsets:
        plain -= term(fields.offsets, fields.offset_steps)
    return plain if fields.factors is None else plain * fields.factors[:, None]


def largest_in_blocks(weights: BlockWeights) -> Tensor:
    """float32 [columns]: a bound on the magnitudes before the factors, found without reading the codes."""
    scheme = weights.scheme
    value = {"iq4": 127, "e2m1": 6, "e4m3": 480, "grid": 16}.get(scheme.values, 1 << scheme.bits)
    if weights.scales is None:
        assert weights.steps is not None
        return value * step_values(scheme, weights.steps.amax(0))
    step = {"int8": 128, "uint4": 15, "odd": 31}.get(scheme.steps, 1)
    bound = value * weights.scales.abs().amax(0).float()
    return step * (bound if weights.offsets is None else bound + weights.offsets.abs().amax(0))


@functools.cache
def grid_of(scheme: Scheme, device: torch.device) -> Tensor:
    """int8 [codes, width]: a scheme's grid, or its table."""
    if scheme.table:
        return torch.tensor(scheme.table, dtype=torch.int8, device=device)[:, None]
    return torch.frombuffer(bytearray(scheme.grid), dtype=torch.int8).view(-1, scheme.width).to(device)


def code_values(scheme: Scheme, codes: Tensor) -> Tensor:
    """[outputs, codes] -> float32 [outputs, codes * width], without signs or zero points."""
    if scheme.values == "e4m3":
        return _e4m3(codes)
    if scheme.table or scheme.grid:
        return (grid_of(scheme, codes.device) * scheme.unit)[codes.int()].flatten(1)
    return codes.float() - (1 << scheme.bits - 1 if scheme.values == "centred" else 0)


def step_values(scheme: Scheme, steps: Tensor) -> Tensor:
    if scheme.steps in ("none", "zero"):
        return steps if scheme.steps == "zero" else torch.ones_like(steps)
    if scheme.steps == "e4m3":
        return _e4m3(steps)
    if scheme.steps == "e8m0":
        return (steps.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return 2 * steps + 1 if scheme.steps == "odd" else steps.view(torch.int8)


def _e4m3(codes: Tensor) -> Tensor:
    """The sign and the other seven bits, in FP16's places, are a 256th of the number."""
    return (codes.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float() * 256
