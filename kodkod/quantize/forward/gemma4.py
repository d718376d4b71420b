"""Gemma 4's block in plain float32 torch. What it takes from earlier blocks travels beside the residual, so that
gradients find their way back."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.projection import rms_norm
from kodkod.kernels.reference.pointwise import activate
from kodkod.models.gemma4 import BranchSpec, Gemma4BlockSpec, PerLayerGateSpec
from kodkod.models.specs import MoeSpec, SelfAttentionSpec
from kodkod.quantize.forward.attention import Positions, mix_heads, project_heads
from kodkod.quantize.forward.experts import mix
from kodkod.quantize.forward.halves import Halves, Trace
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import norm_weight


@dataclass(frozen=True)
class Gemma4Halves(Halves):
    spec: Gemma4BlockSpec

    def attention(self, x: Tensor, positions: Positions, past: Past | None) -> Trace:
        (x, carried), spec, shared = self._split(x), self.spec.attention, self.spec.shared_columns
        assert isinstance(spec, SelfAttentionSpec)
        if self.spec.per_layer and self.spec.per_layer.layer == 0:
            carried = _with_columns(carried, 1, x)
        entry, q, kv = project_heads(self.weights, spec, self.weights.norm(x, self.spec.attention_norm), positions)
        if kv is None:
            k, v = torch.unflatten(carried[..., shared.start : shared.stop], -1, (2, -1, spec.head_dim)).unbind(2)
            kv = k, v
        elif spec.lends:
            carried = _with_columns(carried, shared.start, torch.stack(kv, 2).flatten(2))
        trace = self._projected(x, [entry], mix_heads(self.weights, spec, entry, q, kv, past))
        return replace(trace, result=torch.cat([trace.result, carried], -1))

    def mlp(self, x: Tensor) -> Trace:
        x, carried = self._split(x)
        trace = super().mlp(x) if self.spec.branch is None else self._branch(self.spec.branch, x)
        x = trace.result
        if self.spec.per_layer is not None:
            x = x + self._per_layer(self.spec.per_layer, x, carried)
        return replace(trace, result=torch.cat([x * self.weights.plain[self.spec.scalar], carried], -1))

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[..., : self.spec.mlp_norm.width], x[..., self.spec.mlp_norm.width :]

    def _branch(self, branch: BranchSpec, x: Tensor) -> Trace:
        weights, spec, eps = self.weights, self.spec.mlp, branch.shared_norm.eps
        assert isinstance(spec, MoeSpec) and spec.shared is not None
        seen = rms_norm(x, weights.plain[branch.router_scale] * x.shape[-1] ** -0.5, eps)
        moe = mix(weights, spec, weights.norm(x, self.spec.mlp_norm), seen)
        widening, narrowing = self._dense(spec.shared, weights.norm(x, branch.shared_norm))
        results = narrowing.outputs[spec.shared.down], moe.result
        first, second = map(weights.norm, results, branch.result_norms)
        total, magnitude = self._add(x, first + second, self._result_norm(1))
        # Each result's own norm divides an error by its size once more.
        sizes = [magnitude * (each.detach().square().mean(-1, keepdim=True) + eps).sqrt() for each in results]
        routed, products = moe.beside(sizes[1])
        return Trace(total, (*products, widening, replace(narrowing, magnitude=sizes[0])), routed)

    def _per_layer(self, spec: PerLayerGateSpec, x: Tensor, carried: Tensor) -> Tensor:
        inputs, checkpoint, hidden = self.source.architecture.per_layer_inputs, self.source.checkpoint, x.shape[-1]
        assert inputs is not None
        tokens, embedded = carried[..., 0].detach().long().cpu(), carried[..., 1 : 1 + hidden]
        rows = checkpoint.read_part(f"{inputs.table.name}.weight", tokens.flatten())[:, spec.columns]
        projection = checkpoint.read_part(f"{inputs.projection.name}.weight", spec.columns).to(x)
        weight = norm_weight(self.source, inputs.norm, x.device)
        projected = rms_norm(F.linear(embedded, projection) * hidden**-0.5, weight, inputs.norm.eps)
        own = (projected + rows.to(x).view_as(projected) * inputs.norm.width**0.5) * 0.5**0.5
        gated = activate(self.weights.unquantized(x, spec.gate), spec.activation) * own
        return self.weights.norm(self.weights.unquantized(gated, spec.output), spec.norm)


def _with_columns(x: Tensor, first: int, new: Tensor) -> Tensor:
    return torch.cat([x[..., :first], new, x[..., first + new.shape[-1] :]], -1)
