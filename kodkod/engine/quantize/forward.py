"""A model's parts in plain float32 torch. Unlike the engine's, they show what each matrix sees, and have gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.layers.rotary import rotary_tables
from kodkod.engine.layers.specs import BlockSpec, Matrix, NormSpec
from kodkod.engine.quantize.source import Source
from kodkod.kernels.paged import Rotary

Past = Callable[[Tensor], Tensor]
"""Takes new keys and values [tokens, 2, rows, kv_heads, head_dim], and returns them behind the earlier ones."""

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Product:
    """One input [rows, tokens, in_features], and the output of each matrix that takes it."""

    inputs: Tensor
    outputs: Mapping[Matrix, Tensor]
    # The size [rows, tokens, 1] beside which an error in the outputs counts. A few tokens, such as the first, have a
    # residual hundreds of times the usual size, and would otherwise be all that the calibration sees.
    magnitude: Tensor | float = 1.0


@dataclass(frozen=True)
class Trace:
    result: Tensor
    products: tuple[Product, ...]


@dataclass(frozen=True)
class PlainBlock:
    spec: BlockSpec
    weights: Mapping[Matrix, Tensor]
    biases: Mapping[Matrix, Tensor]
    norms: Mapping[NormSpec, Tensor]

    @classmethod
    def read(cls, source: Source, spec: BlockSpec, device: torch.device) -> "PlainBlock":
        biases = {matrix: source.bias(matrix) for matrix in spec.matrices}
        return cls(
            spec,
            {matrix: source.weight(matrix).to(device).float() for matrix in spec.matrices},
            {matrix: bias.to(device).float() for matrix, bias in biases.items() if bias is not None},
            {norm: source.plain(norm.name).to(device).float() for norm in spec.norms},
        )

    def __call__(self, x: Tensor, rotary: Rotary, past: Past | None = None) -> Trace:
        """x is [rows, tokens, hidden]."""
        attention, mlp = self.spec.attention, self.spec.mlp
        entry = self._multiply(self._norm(x, self.spec.attention_norm), attention.query, attention.key, attention.value)
        x, mixing = self._add(x, self._attend(entry, rotary, past), attention.output)
        widening = self._multiply(self._norm(x, self.spec.mlp_norm), mlp.gate, mlp.up)
        x, narrowing = self._add(x, F.silu(widening.outputs[mlp.gate]) * widening.outputs[mlp.up], mlp.down)
        return Trace(x, (entry, mixing, widening, narrowing))

    def _norm(self, x: Tensor, spec: NormSpec) -> Tensor:
        return _rms_norm(x, self.norms[spec], spec)

    def _multiply(self, x: Tensor, *matrices: Matrix) -> Product:
        return Product(x, {matrix: F.linear(x, self.weights[matrix], self.biases.get(matrix)) for matrix in matrices})

    def _add(self, residual: Tensor, x: Tensor, matrix: Matrix) -> tuple[Tensor, Product]:
        outputs = self._multiply(x, matrix).outputs
        total = residual + outputs[matrix]
        return total, Product(x, outputs, total.detach().norm(dim=-1, keepdim=True).clamp_(min=1e-6))

    def _attend(self, entry: Product, rotary: Rotary, past: Past | None) -> Tensor:
        spec = self.spec.attention
        q, k, v = (torch.unflatten(each, -1, (-1, spec.head_dim)) for each in entry.outputs.values())
        if spec.head_norms:
            q, k = self._norm(q, spec.head_norms[0]), self._norm(k, spec.head_norms[1])
        q, k = _rotate(q, rotary), _rotate(k, rotary)
        if past is not None:
            k, v = past(torch.stack([k, v]).permute(2, 0, 1, 3, 4)).permute(1, 2, 0, 3, 4)
        places = torch.arange(k.shape[1], device=q.device)
        age = places[-q.shape[1] :, None] - places
        # Written out, because the gradients of torch's fused attention differ from run to run on a GPU.
        scores = torch.einsum("rthgd,rshd->rhgts", torch.unflatten(q, 2, (spec.kv_heads, -1)) * spec.head_dim**-0.5, k)
        scores = scores.masked_fill((age < 0) | (age >= (spec.window or len(places))), -torch.inf)
        return torch.einsum("rhgts,rshd->rthgd", scores.softmax(-1), v).flatten(2)


class PlainHead:
    def __init__(self, source: Source, device: torch.device) -> None:
        model = source.architecture
        self._spec, self._norm = model.norm, source.plain(model.norm.name).to(device).float()
        self._weight, bias = source.weight(model.head).to(device), source.bias(model.head)
        self._bias = 0.0 if bias is None else bias.to(device).float()

    def inputs(self, x: Tensor) -> Tensor:
        return _rms_norm(x, self._norm, self._spec)

    def probabilities(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]. The weight is widened in pieces, since it may dwarf a block."""
        inputs = self.inputs(x)
        return (torch.cat([inputs @ part.float().T for part in self._parts()], 1) + self._bias).softmax(-1)

    def gradient(self, x: Tensor, of_logits: Tensor) -> Tensor:
        """At x [tokens, hidden], from that at the logits."""
        pieces = zip(torch.split(of_logits, len(self._parts()[0]), 1), self._parts(), strict=True)
        of_inputs = torch.stack([piece @ part.float() for piece, part in pieces]).sum(0)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.inputs(x), x, of_inputs)[0]

    def _parts(self) -> tuple[Tensor, ...]:
        return torch.split(self._weight, 4096)


class Stream:
    """The calibration rows between two blocks. They wait on the CPU, and pass a block in batches."""

    def __init__(self, source: Source, tokens: Tensor, device: torch.device) -> None:
        self.rotary, self.device = rotary_tables(source.architecture.rope, tokens.shape[1], device), device
        self.batches = [source.embed(rows) for rows in torch.split(tokens, max(_BATCH_TOKENS // tokens.shape[1], 1))]

    def advance(self, block: PlainBlock) -> None:
        for batch in self.batches:
            batch.copy_(block(batch.to(self.device), self.rotary).result)


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row of [rows, vocabulary], on the CPU."""
    sums = probabilities.cpu().double().cumsum_(-1)
    if not sums[:, -1].isfinite().all():
        raise FloatingPointError("its logits are not finite")
    levels = torch.rand(len(sums), 1, generator=generator, dtype=torch.float64) * sums[:, -1:]
    return torch.searchsorted(sums, levels)[:, 0]


def _rms_norm(x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + spec.eps) * weight


def _rotate(x: Tensor, rotary: Rotary) -> Tensor:
    """x is [rows, tokens, heads, head_dim], and the tables have a row for each token."""
    (first, second), cos, sin = x.chunk(2, -1), rotary.cos[:, None], rotary.sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
