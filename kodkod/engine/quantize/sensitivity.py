"""How much an error in each output of each matrix moves the model's predictions.

For small errors, the KL divergence is the squared error times the Fisher information. That is the mean squared
gradient of the loss, when the labels are drawn from the model's own predictions.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from kodkod.engine.layers.specs import Matrix
from kodkod.engine.quantize.forward import PlainBlock, PlainHead, Stream, draw
from kodkod.engine.quantize.source import Source
from kodkod.progress import Progress

_TOKENS = 4096
_HEAD_TOKENS = 128
_FLOOR = 0.1  # of a matrix's mean: an output that this text left idle may matter in another


def measure_sensitivity(
    source: Source, tokens: Tensor, device: torch.device, scratch: Path, progress: Progress
) -> dict[Matrix, Tensor]:
    """float32 [out_features] for each matrix. The head's are all 1, since each token matters in some text."""
    model = source.architecture
    count = min(max(_TOKENS // tokens.shape[1], 1), len(tokens))
    stream = Stream(source, tokens[torch.linspace(0, len(tokens) - 1, count).long()], device)
    total = 3 * len(model.blocks)  # the way back takes twice as long
    for index, spec in enumerate(model.blocks):
        progress(index, total)
        save_file({f"{n}": batch for n, batch in enumerate(stream.batches)}, scratch / f"inputs-{index}")
        stream.advance(PlainBlock.read(source, spec, device))
    gradients = _loss_gradients(PlainHead(source, device), stream)
    found = {model.head: torch.ones(model.vocab_size)}
    for index, spec in reversed(list(enumerate(model.blocks))):
        block, inputs = PlainBlock.read(source, spec, device), load_file(scratch / f"inputs-{index}")
        sums = {matrix: torch.zeros(matrix.out_features, device=device) for matrix in spec.matrices}
        gradients = [_go_back(block, stream, inputs[f"{n}"], each, sums) for n, each in enumerate(gradients)]
        for matrix, squares in sums.items():
            found[matrix] = (squares + _FLOOR * squares.mean()).cpu() / (count * tokens.shape[1])
        progress(total - 2 * index, total)
    return found


def _loss_gradients(head: PlainHead, stream: Stream) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def gradient(x: Tensor) -> Tensor:
        of_logits = head.probabilities(x)
        of_logits[torch.arange(len(x)), draw(of_logits, generator)] -= 1
        return head.gradient(x, of_logits)

    batches = (batch.to(stream.device) for batch in stream.batches)
    return [torch.cat([gradient(x) for x in torch.split(b.flatten(0, 1), _HEAD_TOKENS)]).view_as(b) for b in batches]


def _go_back(block: PlainBlock, stream: Stream, x: Tensor, gradient: Tensor, sums: dict[Matrix, Tensor]) -> Tensor:
    """From the gradient after the block to that before it, adding the squares at each matrix's outputs to `sums`."""
    with torch.enable_grad():
        x = x.to(stream.device, copy=True).requires_grad_()
        trace = block(x, stream.rotary)
        taps = [(matrix, y, product.magnitude) for product in trace.products for matrix, y in product.outputs.items()]
        before, *inside = torch.autograd.grad(trace.result, [x, *(y for _, y, _ in taps)], gradient)
    for (matrix, _, magnitude), each in zip(taps, inside, strict=True):
        sums[matrix] += (each * magnitude).square_().sum((0, 1))  # the Hessian is divided by the same
    return before
