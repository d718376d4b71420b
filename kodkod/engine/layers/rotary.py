"""The cosine and sine tables of rotary position encoding."""

import torch

from kodkod.engine.layers.specs import RopeSpec
from kodkod.kernels.paged import Rotary, all_terms


def rotary_tables(spec: RopeSpec, positions: int, device: torch.device) -> Rotary:
    # In float32, an angle at position 100,000 would be off by up to 0.004 radians.
    frequencies = torch.tensor(spec.frequencies, dtype=torch.float64)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)
    cos, sin = (turn(angles).mul_(spec.magnitude).float().to(device) for turn in (torch.cos, torch.sin))
    return Rotary(cos, sin)


def rotary_position_bytes(spec: RopeSpec, *, waves: bool) -> int:
    """`waves`: with `Rotary.waves`, which the Triton tiers read for quantized keys."""
    pairs = len(spec.frequencies)
    return 2 * 4 * pairs + 2 * 2 * all_terms(2 * pairs) * waves
