"""A mixture of experts in plain float32 torch. It takes one expert at a time, with all the tokens that chose it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.models.specs import MoeSpec
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights

_LEAST_SHARE = 1e-6


@dataclass(frozen=True)
class Routed:
    """Tokens as an MoE layer's experts see them."""

    inputs: Tensor  # [tokens, hidden]
    scores: Tensor  # [tokens, experts]: the log-softmax of the router's
    shares: Tensor  # [tokens, experts]: of each expert in the result, and 0 if it was not chosen
    magnitude: Tensor  # [tokens, 1], as in `LinearActivations`

    def tokens_of(self, expert: int) -> Tensor:
        return self.shares[:, expert].nonzero()[:, 0]


@dataclass(frozen=True)
class MoeResult:
    """What an MoE layer adds to the residual, before the size of that sum is known."""

    result: Tensor
    routed: Routed
    products: tuple[tuple[int, LinearActivations, LinearActivations], ...]  # by expert, if gradients are wanted

    def beside(self, magnitude: Tensor) -> tuple[Routed, list[LinearActivations]]:
        """Sets the magnitudes: an expert's error counts by its share, and that of `down` by `magnitude` too."""
        routed, products = replace(self.routed, magnitude=magnitude.reshape(-1, 1)), []
        for expert, widening, narrowing in self.products:
            tokens = routed.tokens_of(expert)
            inverse = routed.shares[None, tokens, expert, None].clamp(min=_LEAST_SHARE).reciprocal()
            products.append(replace(widening, magnitude=inverse))
            products.append(replace(narrowing, magnitude=inverse * routed.magnitude[tokens]))
        return routed, products


def mix(weights: PlainWeights, spec: MoeSpec, x: Tensor) -> MoeResult:
    """Runs the routed experts, without the shared one, on normed x [rows, tokens, hidden]."""
    flat = x.flatten(0, 1)
    scores = weights.unquantized(flat, spec.router).log_softmax(-1)
    if not scores.isfinite().all():
        raise FloatingPointError(f"the scores of {spec.router.name} are not finite")
    best = scores.argsort(dim=-1, descending=True, stable=True)[:, : spec.active]
    chosen = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False), -torch.inf)
    shares = chosen.softmax(-1) if spec.normalised else chosen.exp()
    routed = Routed(flat.detach(), scores.detach(), shares.detach(), flat.new_ones(len(flat), 1))
    result, products = torch.zeros_like(flat), []
    for index, expert in enumerate(spec.experts):
        if len(tokens := routed.tokens_of(index)):
            widening, wide = weights.widen(flat[None, tokens], expert)
            narrowing = weights.multiply(wide, expert.down)
            result.index_add_(0, tokens, narrowing.outputs[expert.down][0] * shares[tokens, index, None])
            if x.requires_grad:
                products.append((index, widening, narrowing))
    return MoeResult(result.view_as(x), routed, tuple(products))
