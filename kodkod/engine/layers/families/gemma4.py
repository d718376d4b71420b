"""Gemma 4's block, which ends by scaling the whole residual. It may have experts beside its MLP, and an input of its
own."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.layers.block import UNPROJECTED, Block, BlockInputs, StoredBlock
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.layers.moe import Moe
from kodkod.engine.layers.norm import Norm, StoredNorm, StoredPlain
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Normed, Product, Projection, Ready, Residual, RmsNorm
from kodkod.models.gemma4 import BranchSpec, Gemma4BlockSpec, PerLayerGateSpec
from kodkod.models.specs import IDENTITY_EPS, MlpSpec, MoeSpec, NormSpec

_BRANCH_LAUNCHES, _PER_LAYER_LAUNCHES = 8, 6


@dataclass(frozen=True)
class Branch:
    router_norm: Norm
    shared_norm: Norm
    shared: Mlp
    result_norms: tuple[RmsNorm, RmsNorm]  # of the shared MLP, which keeps none of the residual, and of the experts
    sum_norm: Norm  # without its weight, which might overflow FP16

    def __call__(self, moe: Moe, entry: Product, residual: Residual) -> Product:
        """The normed sum of the experts' and the shared MLP's normed results."""
        routed = moe(entry, self.router_norm(residual, None, UNPROJECTED)[1].values()[0])
        shared = self.shared(self.shared_norm(residual, None, self.shared.entry)[1])
        first, _ = self.sum_norm(residual, Normed(shared, self.result_norms[0]), UNPROJECTED)
        return self.sum_norm(first, Normed(routed, self.result_norms[1]), UNPROJECTED)[1]

    def with_kernels(self, kernels: Kernels) -> Self:
        parts = self.router_norm, self.shared_norm, self.sum_norm
        router, shared, total = (norm.with_kernels(kernels) for norm in parts)
        return type(self)(router, shared, self.shared.with_kernels(kernels), self.result_norms, total)


@dataclass(frozen=True)
class PerLayerGate:
    spec: PerLayerGateSpec
    adder: Norm  # an identity
    gate: Projection
    output: Projection
    result_norm: RmsNorm

    def __call__(self, residual: Residual, delta: Product, inputs: Tensor) -> tuple[Residual, Product]:
        residual, gate = self.adder(residual, delta, self.gate)
        gate_up = Ready((gate.values()[0], inputs[:, self.spec.columns]))
        result = self.adder.kernels.swiglu(gate_up, self.output, self.spec.activation)
        return residual, Normed(result, self.result_norm)

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, adder=self.adder.with_kernels(kernels))


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    branch: Branch | None
    per_layer: PerLayerGate | None

    def __call__(
        self, residual: Residual, delta: Product | None, step: PagedStep, inputs: BlockInputs | None = None
    ) -> tuple[Residual, Product | None]:
        if self.branch is None:
            residual, delta = super().__call__(residual, delta, step)
        else:
            assert isinstance(self.mlp, Moe)
            residual, entry = self.attention_norm(residual, delta, self.attention.entry)
            residual, entry = self.mlp_norm(residual, self._normed(self.attention(entry, step), 0), self.mlp.entry)
            delta = self._normed(self.branch(self.mlp, entry, residual), 1)
        if self.per_layer is None:
            return residual, delta
        assert delta is not None and inputs is not None and inputs.per_layer is not None
        return self.per_layer(residual, delta, inputs.per_layer)


class StoredGemma4Block(StoredBlock):
    def __init__(
        self, checkpoint: Checkpoint, spec: Gemma4BlockSpec, sharder: Sharder, whole: StoredBlock | None = None
    ) -> None:
        shared = spec.mlp.shared if isinstance(spec.mlp, MoeSpec) else None
        routed = replace(spec, mlp=replace(spec.mlp, shared=None)) if isinstance(spec.mlp, MoeSpec) else spec
        super().__init__(checkpoint, routed, sharder, whole)
        self._scalar = StoredPlain(checkpoint, spec.scalar, (1,))
        self._branch = _StoredBranch(checkpoint, spec.branch, shared, sharder) if spec.branch and shared else None
        self._per_layer = None if spec.per_layer is None else _StoredPerLayerGate(checkpoint, spec.per_layer)
        if self._branch is not None:
            self.linears = self.linears + self._branch.shared.linears
            self.launches += _BRANCH_LAUNCHES
        self.launches += _PER_LAYER_LAUNCHES if self._per_layer else 0

    def footprint(self, work: Workload) -> Footprint:
        total = super().footprint(work)
        for part in (self._branch, self._per_layer):
            total += Footprint() if part is None else part.footprint(work)
        return total

    def load(self, target: LoadTarget) -> Gemma4Block:
        plain, scalar = super().load(target), float(self._scalar.read(torch.device("cpu")))
        first, second = plain.result_norms
        branch, per_layer = None, None
        if self._branch is not None:
            branch = self._branch.load(target)
            second = RmsNorm.of(second.weight * IDENTITY_EPS**0.5, IDENTITY_EPS)  # the weight that `sum_norm` lacks
        if self._per_layer is None:
            second = _scaling(second, scalar)
        else:
            per_layer = self._per_layer.load(target.kernels, scalar)
        parts = vars(replace(plain, result_norms=(first, second)))
        return Gemma4Block(**parts, branch=branch, per_layer=per_layer)


def _scaling(norm: RmsNorm, scalar: float) -> RmsNorm:
    """A post-norm that also multiplies the sum that it leads to."""
    return replace(RmsNorm.of(norm.weight * scalar, norm.eps), keeps=scalar)


class _StoredBranch:
    def __init__(self, checkpoint: Checkpoint, spec: BranchSpec, shared: MlpSpec, sharder: Sharder) -> None:
        self._hidden, self._eps = spec.shared_norm.width, spec.shared_norm.eps
        self.shared = StoredMlp(checkpoint, shared, sharder)
        self._router_scale = StoredPlain(checkpoint, spec.router_scale, (self._hidden,))
        norms = spec.shared_norm, *spec.result_norms, NormSpec.unweighted(self._hidden, self._eps)
        self._norms = [StoredNorm(checkpoint, norm) for norm in norms]

    def footprint(self, work: Workload) -> Footprint:
        weights = self._router_scale.nbytes + sum(norm.nbytes for norm in self._norms)
        row = self._hidden * (3 * 4 + 4 * work.costs.item)
        return Footprint(weights) + work.activations(row) + self.shared.footprint(work)

    def load(self, target: LoadTarget) -> Branch:
        kernels, device = target.kernels, target.kernels.device
        before, shared, routed, total = self._norms
        router = Norm(kernels, RmsNorm.of(self._router_scale.read(device) * self._hidden**-0.5, self._eps))
        results = replace(shared.weights(device), keeps=0.0), routed.weights(device)
        return Branch(router, before.load(kernels), self.shared.load(target), results, total.load(kernels))


class _StoredPerLayerGate:
    """Small, so every rank holds all of it."""

    def __init__(self, checkpoint: Checkpoint, spec: PerLayerGateSpec) -> None:
        matrices = spec.gate, spec.output
        self._spec, self._linears = (
            spec,
            [find_linear(checkpoint, m.name, m.in_features, m.out_features) for m in matrices],
        )
        self._norms = [StoredNorm(checkpoint, norm) for norm in (NormSpec.identity(spec.norm.width), spec.norm)]

    def footprint(self, work: Workload) -> Footprint:
        row = self._spec.norm.width * (4 + 2 * work.costs.item) + 10 * self._spec.gate.out_features * work.costs.item
        own = Footprint(sum(norm.nbytes for norm in self._norms)) + work.activations(row)
        return own + work.projections(self._linears[:1], self._linears[1:])

    def load(self, kernels: Kernels, scalar: float) -> PerLayerGate:
        (adder, result), (gate, output) = self._norms, (load_projection([each], kernels) for each in self._linears)
        norm = _scaling(result.weights(kernels.device), scalar)
        return PerLayerGate(self._spec, adder.load(kernels), gate, output, norm)
