"""How much an error in each output of each matrix moves the model's predictions.

For small errors, the KL divergence is the squared error times the Fisher information. That is the mean squared
gradient of the loss, when the labels are drawn from the model's own predictions.

An expert's sensitivities lean on its layer's mean, which counts as 128 tokens.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from kodkod.models.specs import MatrixSpec
from kodkod.quantize.forward.block import PlainBlock, PlainHead, Stream, draw
from kodkod.quantize.source import SourceModel, expert_sets
from kodkod.system.progress import Progress

_TOKENS = 4096
_HEAD_TOKENS = 128
_FLOOR = 0.1  # of a matrix's mean: an output that this text left idle may matter in another
_PRIOR_TOKENS = 128  # an expert's own tokens count beside this many at its layer's mean


@dataclass(frozen=True)
class _Sums:
    squares: dict[MatrixSpec, Tensor]  # of the gradients at each output
    tokens: Counter[MatrixSpec]


def measure_sensitivity(
    source: SourceModel, tokens: Tensor, device: torch.device, scratch: Path, progress: Progress
) -> dict[MatrixSpec, Tensor]:
    """Each matrix's sensitivity, float32 [out_features]. The head's is 1, since each token matters in some text."""
    model = source.architecture
    count = min(max(_TOKENS // tokens.shape[1], 1), len(tokens))
    stream = Stream(source, tokens[torch.linspace(0, len(tokens) - 1, count).long()], device)
    total = 3 * len(model.blocks)  # the backward pass takes twice as long
    for index, spec in enumerate(model.blocks):
        progress(index, total)
        save_file({f"{n}": batch for n, batch in enumerate(stream.batches)}, scratch / f"inputs-{index}")
        stream.advance(PlainBlock.read(source, spec, device))
    gradients = _loss_gradients(PlainHead(source, device), stream)
    found = {model.head: torch.ones(model.vocab_size)}
    for index, spec in reversed(list(enumerate(model.blocks))):
        block, inputs = PlainBlock.read(source, spec, device), load_file(scratch / f"inputs-{index}")
        sums = _Sums({matrix: torch.zeros(matrix.out_features, device=device) for matrix in spec.matrices}, Counter())
        gradients = [_backward(block, stream, inputs[f"{n}"], each, sums) for n, each in enumerate(gradients)]
        for place, alike in enumerate(expert_sets(spec)):
            _shrink_to_layer_mean(sums, alike, same_outputs=place == 2)
        for matrix, squares in sums.squares.items():
            found[matrix] = (squares + _FLOOR * squares.mean()).cpu() / sums.tokens[matrix]
        progress(total - 2 * index, total)
    return found


def _shrink_to_layer_mean(sums: _Sums, alike: Sequence[MatrixSpec], *, same_outputs: bool) -> None:
    """Adds the layer's mean as a prior, as an expert sees few tokens. Only `down` has the same outputs in each."""
    mean = torch.stack([sums.squares[matrix] for matrix in alike]).sum(0) / sum(sums.tokens[each] for each in alike)
    for matrix in alike:
        sums.squares[matrix] += _PRIOR_TOKENS * (mean if same_outputs else mean.mean())
        sums.tokens[matrix] += _PRIOR_TOKENS


def _loss_gradients(head: PlainHead, stream: Stream) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def gradient(x: Tensor) -> Tensor:
        logits = head.logits(x)
        of_logits = logits.softmax(-1)
        of_logits[torch.arange(len(x)), draw(of_logits, generator)] -= 1
        return head.gradient(x, logits, of_logits)

    batches = (batch.to(stream.device) for batch in stream.batches)
    return [torch.cat([gradient(x) for x in torch.split(b.flatten(0, 1), _HEAD_TOKENS)]).view_as(b) for b in batches]


def _backward(block: PlainBlock, stream: Stream, x: Tensor, gradient: Tensor, sums: _Sums) -> Tensor:
    """Backpropagates through a block, adding the squared gradients at each matrix's outputs to `sums`."""
    with torch.enable_grad():
        x = x.to(stream.device, copy=True).requires_grad_()
        trace = block(x, stream.positions)
        taps = [(matrix, y, product.magnitude) for product in trace.products for matrix, y in product.outputs.items()]
        before, *inside = torch.autograd.grad(trace.result, [x, *(y for _, y, _ in taps)], gradient)
    for (matrix, _, magnitude), each in zip(taps, inside, strict=True):
        sums.squares[matrix] += (each * magnitude).square_().sum((0, 1))  # the Hessian is divided by the same
        sums.tokens[matrix] += each.shape[0] * each.shape[1]
    return before
