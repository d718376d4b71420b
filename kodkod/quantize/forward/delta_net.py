"""The gated delta-net in plain float32 torch, between its entry and its output matrix.

For each token, a head's state S [key_dim, value_dim] decays, and then gains k u', where the *correction* u is
strength * (v - S' k). The result is S' q. Within a chunk, the corrections solve one triangular system, so the backward
pass keeps a state for each chunk and not for each token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.reference.recurrent import separated
from kodkod.models.specs import DeltaNetSpec
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights

_CHUNK = 64
_UNIT_EPS = 1e-6


def recur(weights: PlainWeights, spec: DeltaNetSpec, x: Tensor, past: Past | None) -> tuple[LinearActivations, Tensor]:
    """Runs the recurrence on normed x [rows, tokens, hidden]. Returns the entry's activations and `output`'s input."""
    entry, small = weights.multiply(x, *spec.matrices[:-1]), [weights.unquantized(x, each) for each in spec.small]
    if spec.interleaved:
        qkv, gate = separated(entry.outputs[spec.interleaved[0]], spec.key_heads, spec.key_dim)
        b, a = (each.flatten(-2) for each in torch.unflatten(small[0], -1, (spec.key_heads, 2, -1)).unbind(-2))
    else:
        (qkv, gate), (b, a) = entry.outputs.values(), small
    taps, log_rate, step_bias = (weights.plain[f"{spec.name}.{part}"] for part in ("conv1d.weight", "A_log", "dt_bias"))
    mixed, keys = convolve(qkv, taps.flatten(1), past), spec.key_heads * spec.key_dim
    q, k = (_unit_heads(mixed[..., first : first + keys], spec) for first in (0, keys))
    v = torch.unflatten(mixed[..., 2 * keys :], -1, (spec.value_heads, -1))
    results = scan(q, k, v, b.sigmoid(), -log_rate.exp() * F.softplus(a + step_bias), past, corrects=True)
    normed = weights.norm(results * spec.key_dim**-0.5, spec.norm)
    return entry, normed.flatten(2) * (gate.sigmoid() if spec.sigmoid_gate else F.silu(gate))


def scan(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, past: Past | None, *, corrects: bool
) -> Tensor:
    """Each token's result. All are [rows, tokens, heads, ...]. Unless it `corrects`, u is strength * v."""
    state, results = v.new_zeros(len(v), *k.shape[2:], v.shape[3]), []
    if past is not None:
        state = past.recall("state", state)
    by_head = (each.transpose(1, 2) for each in (q, k, v, strength[..., None], log_decay[..., None]))
    for chunk in zip(*(torch.split(each, _CHUNK, 2) for each in by_head), strict=True):
        result, state = _chunk(state, *chunk, corrects=corrects)
        results.append(result)
    if past is not None:
        past.keep("state", state)
    return torch.cat(results, 2).transpose(1, 2)


def convolve(x: Tensor, taps: Tensor, past: Past | None, bias: Tensor | None = None) -> Tensor:
    """The causal convolution of x [rows, tokens, channels]. The last of `taps` [channels, count] is the token's own."""
    tokens, before = x.shape[1], x.new_zeros(len(x), taps.shape[1] - 1, x.shape[2])
    x = torch.cat([before if past is None else past.recall("taps", before), x], 1)
    if past is not None:
        past.keep("taps", x[:, tokens:])
    total = x[:, :tokens] * taps[:, 0]
    for tap in range(1, taps.shape[1]):
        total = torch.addcmul(total, x[:, tap : tap + tokens], taps[:, tap])
    return F.silu(total if bias is None else total + bias)


def _unit_heads(x: Tensor, spec: DeltaNetSpec) -> Tensor:
    """Queries or keys of length 1, each repeated for the value heads that it serves."""
    x = torch.unflatten(x, -1, (spec.key_heads, 1, -1))
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _UNIT_EPS)
    return x.expand(-1, -1, -1, spec.value_heads // spec.key_heads, -1).flatten(2, 3)


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, *, corrects: bool
) -> tuple[Tensor, Tensor]:
    """One chunk's results, and the next state. All but the state are [rows, heads, tokens, width]."""
    earlier = torch.ones(q.shape[2], q.shape[2], device=q.device).tril()
    # [t, s] is what is left at token t of a change at token s. A difference of two running sums would lose digits.
    left = (earlier @ (log_decay * earlier.tril(-1))).exp() * earlier
    of_state = (earlier @ log_decay).exp()
    corrections = strength * (v - of_state * k @ state if corrects else v)
    if corrects:
        overlaps = (strength * k @ k.mT * left).tril(-1)
        corrections = torch.linalg.solve_triangular(overlaps, corrections, upper=False, unitriangular=True)
    results = of_state * q @ state + (q @ k.mT * left) @ corrections
    return results, of_state[:, :, -1:] * state + (k.mT * left[:, :, -1:]) @ corrections
