"""The specs of Gemma 4's block."""

from dataclasses import dataclass

from kodkod.kernels.ops.activations import Activation
from kodkod.models.specs import BlockSpec, MatrixSpec, NormSpec, Shapes


@dataclass(frozen=True)
class BranchSpec:
    """What sets Gemma 4's experts apart. The router, the experts and the shared MLP each norm the residual for
    themselves, and the two results are normed before they are added."""

    router_scale: str  # a tensor [hidden]: the weight of the router's norm, whose result is divided by sqrt(hidden)
    shared_norm: NormSpec
    result_norms: tuple[NormSpec, NormSpec]  # of the shared MLP and of the experts


@dataclass(frozen=True)
class PerLayerGateSpec:
    """A third addition to the residual: the layer's own input (see `PerLayerInputsSpec`), gated by the residual."""

    layer: int
    gate: MatrixSpec  # not quantized by converters
    output: MatrixSpec  # likewise
    norm: NormSpec  # of the output's result
    activation: Activation

    @property
    def columns(self) -> slice:
        """Of this layer's input among all layers'."""
        return slice(self.layer * self.gate.out_features, (self.layer + 1) * self.gate.out_features)


@dataclass(frozen=True, kw_only=True)
class Gemma4BlockSpec(BlockSpec):
    scalar: str  # a tensor [1] that multiplies the block's whole result
    branch: BranchSpec | None = None
    per_layer: PerLayerGateSpec | None = None
    # Among the converter's `carried` columns, the token is followed by its embedding, and then by the keys and values
    # of each layer that lends them. These are the ones that this layer lends or borrows.
    shared_columns: range = range(0)

    @property
    def carried(self) -> int:
        return max(self.shared_columns.stop, 1 + self.mlp_norm.width if self.per_layer else 0)

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        branch = (self.branch.shared_norm, *self.branch.result_norms) if self.branch else ()
        return *super().norms, *branch, *([self.per_layer.norm] if self.per_layer else [])

    @property
    def plain(self) -> Shapes:
        own: dict[str, tuple[int, ...]] = {self.scalar: (1,)}
        if self.branch:
            own[self.branch.router_scale] = (self.mlp_norm.width,)
        for matrix in (self.per_layer.gate, self.per_layer.output) if self.per_layer else ():
            own[f"{matrix.name}.weight"] = matrix.out_features, matrix.in_features
        return {**super().plain, **own}
