"""The two halves of the usual block, in plain float32 torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.mamba import MambaSpec
from kodkod.models.specs import Absent, BlockSpec, DeltaNetSpec, MlpSpec, MoeSpec, NormSpec, SelfAttentionSpec
from kodkod.quantize.forward.attention import Positions, attend
from kodkod.quantize.forward.delta_net import recur
from kodkod.quantize.forward.experts import Routed, mix
from kodkod.quantize.forward.latent import attend_latents
from kodkod.quantize.forward.mamba import mamba
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights
from kodkod.quantize.source import SourceModel

Mixed = tuple[*tuple[LinearActivations, ...], Tensor]
"""The activations of a mixer's matrices before its output matrix, and then that one's input."""

MIXERS: dict[type, Callable[[PlainWeights, Any, Tensor, Positions, Past | None], Mixed]] = {
    DeltaNetSpec: lambda weights, spec, x, positions, past: recur(weights, spec, x, past),
    LatentAttentionSpec: attend_latents,
    MambaSpec: lambda weights, spec, x, positions, past: mamba(weights, spec, x, past),
    SelfAttentionSpec: attend,
}


@dataclass(frozen=True)
class Trace:
    result: Tensor
    products: tuple[LinearActivations, ...]  # routed experts have them only if the input wants a gradient
    routed: Routed | None = None


@dataclass(frozen=True)
class Halves:
    """Each half takes and returns rows [rows, tokens, width]: the residual, and then what `BlockSpec.carried` asks
    for. The first may append more columns, which only the second sees."""

    spec: BlockSpec
    weights: PlainWeights
    source: SourceModel

    def attention(self, x: Tensor, positions: Positions, past: Past | None) -> Trace:
        if isinstance(self.spec.attention, Absent):
            return Trace(x, ())
        trace = self._mixer(x, self.weights.norm(x, self.spec.attention_norm), positions, past)
        return replace(trace, result=torch.cat([trace.result, x], -1)) if self.spec.parallel else trace

    def mlp(self, x: Tensor) -> Trace:
        if isinstance(self.spec.mlp, Absent):
            return Trace(x, ())
        x, seen = x.chunk(2, -1) if self.spec.parallel else (x, x)
        return self._feed_forward(x, self.weights.norm(seen, self.spec.mlp_norm))

    def _mixer(self, x: Tensor, normed: Tensor, positions: Positions, past: Past | None) -> Trace:
        spec = self.spec.attention
        *entries, mixed = MIXERS[type(spec)](self.weights, spec, normed, positions, past)
        return self._projected(x, entries, mixed)

    def _projected(self, x: Tensor, entries: list[LinearActivations], mixed: Tensor) -> Trace:
        """Adds the mixer's result to x."""
        matrix = self.spec.attention.matrices[-1]
        output = self.weights.multiply(mixed, matrix)
        total, magnitude = self._add(x, output.outputs[matrix], self._result_norm(0))
        return Trace(total, (*entries, replace(output, magnitude=magnitude)))

    def _feed_forward(self, x: Tensor, normed: Tensor) -> Trace:
        if isinstance(spec := self.spec.mlp, MoeSpec):
            return self._moe(spec, x, normed)
        assert isinstance(spec, MlpSpec)
        widening, narrowing = self._dense(spec, normed)
        total, magnitude = self._add(x, narrowing.outputs[spec.down], self._result_norm(1))
        return Trace(total, (widening, replace(narrowing, magnitude=magnitude)))

    def _dense(self, spec: MlpSpec, normed: Tensor) -> tuple[LinearActivations, LinearActivations]:
        widening, wide = self.weights.widen(normed, spec)
        return widening, self.weights.multiply(wide, spec.down)

    def _moe(self, spec: MoeSpec, x: Tensor, normed: Tensor) -> Trace:
        moe = mix(self.weights, spec, normed)
        delta, shared = moe.result, None
        if spec.shared is not None:
            shared = self._dense(spec.shared, normed)
            share = 1.0 if spec.shared_gate is None else self.weights.unquantized(normed, spec.shared_gate).sigmoid()
            delta = delta + share * shared[1].outputs[spec.shared.down]
        total, magnitude = self._add(x, delta, self._result_norm(1))
        routed, products = moe.beside(magnitude)
        if shared is not None:
            products += [shared[0], replace(shared[1], magnitude=magnitude)]
        return Trace(total, tuple(products), routed)

    def _result_norm(self, half: int) -> NormSpec | None:
        return self.spec.result_norms[half] if self.spec.result_norms else None

    def _add(self, residual: Tensor, delta: Tensor, norm: NormSpec | None) -> tuple[Tensor, Tensor]:
        """The new residual, and the magnitude of the product that gave `delta`."""
        total = residual + (delta if norm is None else self.weights.norm(delta, norm))
        magnitude = total.detach().norm(dim=-1, keepdim=True).clamp_(min=1e-6)
        if norm is not None:  # which divides an error by the size of delta
            magnitude *= (delta.detach().square().mean(-1, keepdim=True) + norm.eps).sqrt()
        return total, magnitude
