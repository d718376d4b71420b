"""What stands in a norm's place where the residual has several streams."""

from dataclasses import dataclass

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.interface import Workload
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.projection import Product, Projection, Residual
from kodkod.kernels.ops.streams import Injected, MixedResidual, StreamMixer
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.streams import StreamMixerSpec

LAUNCHES = 7  # beyond a norm's


@dataclass(frozen=True)
class MixingNorm(Norm):
    mixer: StreamMixer

    def __call__(self, residual: Residual, delta: Product | None, then: Projection) -> tuple[MixedResidual, Product]:
        assert delta is None or isinstance(delta, Injected)
        return self.kernels.mix_streams(residual.total, delta, self.weights, self.mixer, then)


class StoredMixingNorm(StoredNorm):
    """Every rank has the whole mixer."""

    def __init__(self, checkpoint: Checkpoint, spec: StreamMixerSpec) -> None:
        super().__init__(checkpoint, spec)
        self._spec = spec
        self.linears = find_linears(checkpoint, (spec.down, spec.up))
        self._inject = find_linears(checkpoint, [spec.inject] if spec.inject else [])
        for layer in (each.layer for each in self._inject if each.layer.has("bias")):
            raise layer.damaged("it has a bias, which this architecture does not have")

    def footprint(self, work: Workload) -> Footprint:
        """Beyond that of the norm."""
        spec, item = self._spec, work.costs.item
        row = spec.width * item * (2 if work.costs.fused else 10) + 2 * spec.down.out_features * item
        held = Footprint(weights=4 * spec.streams * spec.width * len(self._inject))
        return held + work.activations(row) + work.projections(*([each] for each in self.linears))

    def load(self, kernels: Kernels) -> MixingNorm:
        inject, device = None, kernels.device
        for linear in self._inject:
            stored = dequantize(linear.read(device)) if linear.format.quantized else linear.layer.read("weight", device)
            inject = stored[: self._spec.streams, : self._spec.width].float().contiguous()
        down, up = (load_projection([each], kernels) for each in self.linears)
        return MixingNorm(kernels, self.weights(device), StreamMixer(self._spec.streams, down, up, inject))
