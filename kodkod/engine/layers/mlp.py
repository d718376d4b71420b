"""The feed-forward layer, with a gate (SwiGLU or GeGLU) or without.

Some activations lead beyond FP16: a square does from 256, and the unweighted results of gpt-oss-120b's last experts do.
Such a layer is *shrunk*. Its inner values and all that follows are `SHRINKAGE` times the model's, until they join the
float32 residual. That holds on a CPU too, whose prefills may visit a GPU.
"""

import math
from dataclasses import astuple, dataclass, replace

import torch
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
from kodkod.kernels.ops.activations import Activation, ClampedSwiglu, Xielu
from kodkod.kernels.ops.projection import Normed, Product, RmsNorm
from kodkod.models.specs import IDENTITY_EPS, MlpSpec, XieluSpec

SHRINKAGE = 2.0**-6
_XIELU_DEFAULTS = {"beta": 0.5, "eps": -1e-6}  # they are not trained, and converters may leave them out


@dataclass(frozen=True, kw_only=True)
class FeedForward(Layer):
    restorer: RmsNorm | None = None  # if the layer is shrunk: an identity, over `SHRINKAGE`

    def _finished(self, result: Product) -> Product:
        return self.join(result) if self.restorer is None else Normed(self.join(result), self.restorer)


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    """A loaded MLP, whose `entry` is the up matrix behind any gate, and whose `output` is the down matrix."""

    activation: Activation

    def __call__(self, entry: Product) -> Product:
        return self._finished(self.kernels.swiglu(entry, self.output, self.activation))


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
        own = restorer_footprint(self._activation, self.linears[-1].shape[1], work)
        return own + work.activations(row) + work.projections(self.linears[:-1], self.linears[-1:])

    def load(self, target: LoadTarget) -> Mlp:
        kernels, (*entry, down) = target.kernels, self.linears
        activation, factor = shrunk(read_activation(self._checkpoint, self._activation))
        return Mlp(
            kernels=kernels,
            entry=load_projection(entry, kernels),
            output=load_projection([down.with_bias_times(factor)], kernels),
            join=summed(target.collectives),
            activation=activation,
            restorer=restorer_of(factor, down.layer.out_features, kernels.device),
        )


def shrunk(activation: Activation) -> tuple[Activation, float]:
    """The activation as a layer applies it, and the factor by which that differs."""
    if isinstance(activation, ClampedSwiglu):
        return replace(activation, factor=SHRINKAGE), SHRINKAGE
    curve = Xielu(1.0, 0.0, 0.0, 0.0) if activation == "relu2" else activation
    if isinstance(curve, Xielu):
        positive, negative, beta = (SHRINKAGE * number for number in astuple(curve)[:3])
        return Xielu(positive, negative, beta, curve.eps), SHRINKAGE
    return activation, 1.0


def restorer_of(factor: float, width: int, device: torch.device) -> RmsNorm | None:
    if factor == 1:
        return None
    gain = IDENTITY_EPS**0.5 / factor
    return RmsNorm(torch.full((width,), gain, device=device), IDENTITY_EPS, gain)


def restorer_footprint(activation: Activation | XieluSpec, width: int, work: Workload) -> Footprint:
    if not isinstance(activation, XieluSpec) and shrunk(activation)[1] == 1:
        return Footprint()
    return Footprint(weights=4 * width) + work.activations(3 * 4 * width)  # which a segment's last takes in PyTorch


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
