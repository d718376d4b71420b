"""Mamba-2 as its headers describe it."""

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, listed
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import FLOATS, LayerTensors
from kodkod.engine.layers.interface import LoadTarget, StoredLayer, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.layers.recurrent.mixer import RecurrentMixer, key_heads_of, load_entry, load_mixer, state_footprint
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.kernels.ops.recurrent import CHUNK, RecurrentShape, RecurrentWeights
from kodkod.models.mamba import MambaSpec
from kodkod.system.units import ceil_div


class StoredMamba(StoredLayer[RecurrentMixer]):
    launches = 2

    def __init__(self, checkpoint: Checkpoint, spec: MambaSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears, self._spec = find_linears(checkpoint, spec.matrices), spec
        self._tensors = LayerTensors(checkpoint, spec.name, spec.entry.in_features, spec.output.out_features)
        self._norm = StoredNorm(checkpoint, spec.norm)
        for name, shape in spec.plain.items():
            self._tensors.require(name.removeprefix(f"{spec.name}."), FLOATS, *shape)
        self._sharding, self._groups = OutputSharding(), range(spec.groups)
        self._picks: list[range] = []
        if sharder.ranks > 1:
            self._shard(sharder)
        self._heads = features_of(self._groups, spec.heads // spec.groups)
        sizes = len(self._groups), len(self._heads), spec.state_dim, spec.width // spec.heads, spec.taps
        self._shape = RecurrentShape(*sizes, mamba=True)

    def footprint(self, work: Workload) -> Footprint:
        shape, costs = self._shape, work.costs
        # What is projected, twice if it is picked from, and the result after its norm.
        row = ((1 + bool(self._picks)) * sum(shape.projected) + shape.width + self._sharding.row_values) * costs.item
        once = 0
        if costs.fused and not costs.on_cpu_backend:  # convolved inputs, and results with their squares in float32
            row += 2 * shape.channels + 4 * shape.width + shape.value_heads * (8 + 4 * ceil_div(shape.value_dim, 32))
            once = CHUNK * row
        small = 4 * ((shape.taps + 1) * shape.channels + 3 * shape.value_heads + shape.width)
        own = Footprint(weights=small, scratch=once) + state_footprint(shape, work) + work.activations(row)
        return own + work.projections(self.linears[:1], self.linears[1:])

    def load(self, target: LoadTarget) -> RecurrentMixer:
        kernels = target.kernels
        entry, output = load_entry(self.linears[:1], self._picks, kernels), load_projection(self.linears[1:], kernels)
        return load_mixer(target, self._read(kernels.device), self.linears, entry, output, self._sharding)

    def _channels(self, first: int = 0) -> list[range]:
        """This rank's x, B and C, where those of all ranks begin at `first`."""
        spec, groups = self._spec, self._groups
        starts = first + spec.width, first + spec.width + spec.groups * spec.state_dim
        x = features_of(groups, spec.width // spec.groups, first)
        return [x, *(features_of(groups, spec.state_dim, start) for start in starts)]

    def _read(self, device: torch.device) -> RecurrentWeights:
        spec, tensors, heads, runs = self._spec, self._tensors, listed(self._heads), self._channels()
        bias = tensors.read("conv1d.bias").float() if spec.biased else torch.zeros(spec.channels)
        filters = torch.cat([tensors.read("conv1d.weight")[:, 0].T.float(), bias[None]])
        logs, offsets, skips = (tensors.read(name)[heads].float() for name in ("A_log", "dt_bias", "D"))
        norm = self._norm.read(torch.device("cpu"))[listed(runs[0])]
        own = filters[:, torch.cat([listed(run) for run in runs])], -logs.exp(), offsets, norm, skips
        filters, rates, offsets, norm, skips = (x.contiguous().to(device) for x in own)
        return RecurrentWeights(self._shape, filters, rates, offsets, norm, self._norm.eps, skips, spec.step_limits)

    def _shard(self, sharder: Sharder) -> None:
        """A rank takes whole groups, as the norm spans one. If there are too few, ranks share only the output."""
        spec, (entry, output) = self._spec, self.linears
        if spec.groups < sharder.ranks:
            outputs = sharder.features("Mamba output", spec.output.out_features)
            self.linears = [entry, output.cut(Cut(range(spec.width), outputs[sharder.rank]))]
            self._sharding = OutputSharding(outputs=outputs)
            return
        groups = key_heads_of(sharder, "Mamba", spec.groups)
        self._groups, features = (
            groups[sharder.rank],
            tuple(features_of(run, spec.width // spec.groups) for run in groups),
        )
        steps = features_of(self._groups, spec.heads // spec.groups, spec.width + spec.channels)
        entry, self._picks = entry.cut_runs([features[sharder.rank], *self._channels(spec.width), steps])
        output, self._sharding = cut_output(output, features, sharder, "Mamba")
        self.linears = [entry, output]
