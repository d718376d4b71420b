"""Mamba-2 in plain float32 torch, between its two matrices. It is a delta-net whose corrections are its inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.projection import rms_norm
from kodkod.models.mamba import MambaSpec
from kodkod.quantize.forward.delta_net import convolve, scan
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights


def mamba(weights: PlainWeights, spec: MambaSpec, x: Tensor, past: Past | None) -> tuple[LinearActivations, Tensor]:
    """Runs the recurrence on normed x [rows, tokens, hidden]. Returns the entry's activations and `output`'s input."""
    entry, parts = weights.multiply(x, spec.entry), ("conv1d.weight", "A_log", "dt_bias", "D")
    taps, log_rate, step_bias, skip = (weights.plain[f"{spec.name}.{part}"] for part in parts)
    gate, inputs, step = entry.outputs[spec.entry].split_with_sizes([spec.width, spec.channels, spec.heads], -1)
    mixed = convolve(inputs, taps.flatten(1), past, weights.plain.get(f"{spec.name}.conv1d.bias"))
    v = torch.unflatten(mixed[..., : spec.width], -1, (spec.heads, -1))
    shared = torch.unflatten(mixed[..., spec.width :], -1, (2, spec.groups, -1))
    k, q = shared.repeat_interleave(spec.heads // spec.groups, 3).unbind(2)
    step = F.softplus(step + step_bias).clamp(*spec.step_limits)
    results = scan(q, k, v, step, -log_rate.exp() * step, past, corrects=False) + skip[:, None] * v
    groups = torch.unflatten(results.flatten(2) * F.silu(gate), -1, (spec.groups, -1))
    return entry, rms_norm(groups, weights.norms[spec.norm].view(spec.groups, -1), spec.norm.eps).flatten(2)
