"""The feed-forward layer, with a gate (SwiGLU or GeGLU) or without."""

import math
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, Features
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import Layer, LoadTarget, StoredLayer, Workload
from kodkod.engine.sharding.exchange import summed
from kodkod.engine.sharding.shards import Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.ops.activations import Activation, Xielu
from kodkod.kernels.ops.projection import Product
from kodkod.models.specs import MlpSpec, XieluSpec

_XIELU_DEFAULTS = {"beta": 0.5, "eps": -1e-6}  # they are not trained, and converters may leave them out


@dataclass(frozen=True, kw_only=True)
class Mlp(Layer):
    """A loaded MLP, whose `entry` is the up matrix behind any gate, and whose `output` is the down matrix."""

    activation: Activation

    def __call__(self, entry: Product) -> Product:
        return self.join(self.kernels.swiglu(entry, self.output, self.activation))


class StoredMlp(StoredLayer[Mlp]):
    def __init__(self, checkpoint: Checkpoint, spec: MlpSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        self._checkpoint, self._activation = checkpoint, spec.activation
        for name in spec.plain:
            if name in checkpoint or name.rpartition(".")[2] not in _XIELU_DEFAULTS:
                require_floats(checkpoint, name, 1)
        if sharder.ranks > 1:
            self.linears = _sharded(self.linears, sharder)

    def footprint(self, work: Workload) -> Footprint:
        # Gate, up and their product. The reference computes that in twice the precision, with three temporaries.
        row = (3 if work.costs.fused else 10) * self.linears[0].shape[1] * work.costs.item
        return work.activations(row) + work.projections(self.linears[:-1], self.linears[-1:])

    def load(self, target: LoadTarget) -> Mlp:
        entry, down = (load_projection(group, target.kernels) for group in (self.linears[:-1], self.linears[-1:]))
        join, activation = summed(target.collectives), read_activation(self._checkpoint, self._activation)
        return Mlp(kernels=target.kernels, entry=entry, output=down, join=join, activation=activation)


def require_floats(checkpoint: Checkpoint, name: str, count: int) -> None:
    info = checkpoint.info(name)
    if math.prod(info.shape) != count or not info.dtype.is_floating_point:
        raise KodkodError(
            f"'{name}' in {checkpoint.folder} is {info.dtype} {list(info.shape)}, but config.json implies floats of "
            f"shape [{count}]. Check that config.json belongs to these weights."
        )


def read_floats(checkpoint: Checkpoint, name: str) -> Tensor:
    """A few numbers as a float32 vector. They steer kernels, where a NaN might never show."""
    values = checkpoint.read(name).float().flatten()
    if not values.isfinite().all():
        raise KodkodError(f"'{name}' in {checkpoint.folder} is not finite. Download the model again.")
    return values


def read_activation(checkpoint: Checkpoint, spec: Activation | XieluSpec) -> Activation:
    if not isinstance(spec, XieluSpec):
        return spec
    positive, negative = (float(F.softplus(read_floats(checkpoint, f"{spec.name}.alpha_{side}"))) for side in "pn")
    beta, eps = (
        float(read_floats(checkpoint, name)) if (name := f"{spec.name}.{part}") in checkpoint else default
        for part, default in _XIELU_DEFAULTS.items()
    )
    return Xielu(positive, beta + negative, beta, eps)


def _sharded(linears: list[StoredLinear], sharder: Sharder) -> list[StoredLinear]:
    """Cuts gate, up and down to a rank's inner features. Any features will do, so where `down` is permuted, they are
    picked to suit it, and nothing has to be permuted between the ranks."""
    down = linears[-1]
    best, least = max(each.format.block for each in linears), max(each.format.input_unit for each in linears)
    runs = sharder.features("MLP", down.layer.in_features, best, least)
    inner: Features = runs[sharder.rank]
    if down.permuted:
        inner = down.deal_inputs([len(run) for run in runs], sharder.rank)
    hidden = range(down.layer.out_features)
    entry = [linear.cut(Cut(hidden, inner)) for linear in linears[:-1]]
    return [*entry, down.cut(Cut(inner, hidden, biased=sharder.rank == 0))]
