"""A model's parts in plain float32 torch. Unlike the engine's, they show what each matrix sees, and have gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.kernels.ops.projection import rms_norm
from kodkod.models.gemma4 import Gemma4BlockSpec
from kodkod.models.specs import BlockSpec
from kodkod.models.streams import StreamBlockSpec, StreamMixerSpec
from kodkod.quantize.forward.attention import Positions
from kodkod.quantize.forward.gemma4 import Gemma4Halves
from kodkod.quantize.forward.halves import Halves, Trace
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.streams import PlainMixer, StreamHalves
from kodkod.quantize.forward.weights import PlainWeights, ReadMatrix, norm_weight
from kodkod.quantize.source import SourceModel

BLOCKS: dict[type, type[Halves]] = {
    BlockSpec: Halves,
    Gemma4BlockSpec: Gemma4Halves,
    StreamBlockSpec: StreamHalves,
}

_BATCH_TOKENS = 1024
_EXPERT_BATCHES = 16  # batches that pass an MoE layer together, since each pass reads every expert


@dataclass(frozen=True)
class PlainBlock:
    spec: BlockSpec
    weights: PlainWeights
    _halves: Halves

    @classmethod
    def read(
        cls, source: SourceModel, spec: BlockSpec, device: torch.device, matrices: ReadMatrix | None = None
    ) -> "PlainBlock":
        """Reads a block. `matrices`, if given, supplies the weights in place of the source's."""
        weights = PlainWeights(source, spec, device, matrices or source.weight)
        return cls(spec, weights, BLOCKS[type(spec)](spec, weights, source))

    def __call__(self, x: Tensor, positions: Positions, past: Past | None = None) -> Trace:
        """Runs the block on x [rows, tokens, width]."""
        first = self.attention(x, positions, past)
        second = self.mlp(first.result)
        return replace(second, products=first.products + second.products)

    def attention(self, x: Tensor, positions: Positions, past: Past | None = None) -> Trace:
        return self._halves.attention(x, positions, past)

    def mlp(self, x: Tensor) -> Trace:
        return self._halves.mlp(x)


class PlainHead:
    def __init__(self, source: SourceModel, device: torch.device) -> None:
        model = source.architecture
        self._spec, self._norm, self._softcap = model.norm, norm_weight(source, model.norm, device), model.softcap
        self._mixer = PlainMixer(source, model.norm, device) if isinstance(model.norm, StreamMixerSpec) else None
        self._parts, bias = torch.split(source.weight(model.head).to(device), 4096), source.bias(model.head)
        self._bias = 0.0 if bias is None else bias.to(device).float()

    def inputs(self, x: Tensor) -> Tensor:
        if self._mixer:
            return self._mixer(x)[0]
        return rms_norm(x[..., : len(self._norm)], self._norm, self._spec.eps, self._spec.centred)

    def logits(self, x: Tensor) -> Tensor:
        """Logits [tokens, vocabulary] of x [tokens, hidden]. The weight may dwarf a block, so it is cast in pieces."""
        inputs = self.inputs(x)
        logits = torch.cat([inputs @ part.float().T for part in self._parts], 1) + self._bias
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def gradient(self, x: Tensor, logits: Tensor, of_logits: Tensor) -> Tensor:
        """The gradient at x [tokens, hidden], from the gradient at its logits."""
        if self._softcap:
            of_logits = of_logits * (1 - (logits / self._softcap).square())
        pieces = zip(torch.split(of_logits, len(self._parts[0]), 1), self._parts, strict=True)
        of_inputs = torch.stack([piece @ part.float() for piece, part in pieces]).sum(0)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.inputs(x), x, of_inputs)[0]


class Stream:
    """The calibration rows between two blocks. They wait on the CPU, and pass a block in batches."""

    def __init__(self, source: SourceModel, tokens: Tensor, device: torch.device) -> None:
        self.positions, self.device = Positions(tokens.shape[1]), device
        self.batches = [source.embed(rows) for rows in torch.split(tokens, max(_BATCH_TOKENS // tokens.shape[1], 1))]

    def traces(self, block: PlainBlock, *, advance: bool = False) -> Iterator[Trace]:
        """A trace of each half of the block, for each batch. With `advance`, the rows become the block's results."""
        count = _EXPERT_BATCHES if block.spec.mlp.experts else 1
        for first in range(0, len(self.batches), count):
            batches, middles = self.batches[first : first + count], []
            for batch in batches:
                yield (trace := block.attention(batch.to(self.device), self.positions))
                middles.append(trace.result)
            yield (trace := block.mlp(torch.cat(middles)))
            if advance:
                for batch, result in zip(batches, torch.split(trace.result, len(batches[0])), strict=True):
                    batch.copy_(result)

    def advance(self, block: PlainBlock) -> None:
        for _ in self.traces(block, advance=True):
            pass


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row of [rows, vocabulary], on the CPU."""
    sums = probabilities.cpu().double().cumsum_(-1)
    if not sums[:, -1].isfinite().all():
        raise FloatingPointError("its logits are not finite")
    levels = torch.rand(len(sums), 1, generator=generator, dtype=torch.float64) * sums[:, -1:]
    return torch.searchsorted(sums, levels)[:, 0]
