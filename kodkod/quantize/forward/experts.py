"""A mixture of experts in plain float32 torch. It takes one expert at a time, with all the tokens that chose it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.engine.layers.moe import read_routing
from kodkod.kernels.reference.experts import route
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
    latent: tuple[LinearActivations, ...]

    def beside(self, magnitude: Tensor) -> tuple[Routed, list[LinearActivations]]:
        """Sets the magnitudes: an expert's error counts by its share, and that of `down` by `magnitude` too."""
        routed, products = replace(self.routed, magnitude=magnitude.reshape(-1, 1)), []
        for expert, widening, narrowing in self.products:
            tokens = routed.tokens_of(expert)
            inverse = routed.shares[None, tokens, expert, None].abs().clamp(min=_LEAST_SHARE).reciprocal()
            products.append(replace(widening, magnitude=inverse))
            products.append(replace(narrowing, magnitude=inverse * routed.magnitude[tokens]))
        if self.latent:
            products += [self.latent[0], replace(self.latent[1], magnitude=magnitude)]
        return routed, products


def mix(weights: PlainWeights, spec: MoeSpec, x: Tensor, router_input: Tensor | None = None) -> MoeResult:
    """Runs the routed experts, without the shared one, on normed x [rows, tokens, hidden]. `router_input` is what the
    router reads in its place."""
    scores = weights.unquantized((x if router_input is None else router_input).flatten(0, 1), spec.router)
    if not scores.isfinite().all():
        raise FloatingPointError(f"the scores of {spec.router.name} are not finite")
    chosen, own = route(read_routing(weights.checkpoint, spec, range(len(spec.experts))), scores)
    shares, latent = torch.zeros_like(scores).scatter(1, chosen, own.float()), []
    if spec.latent:
        latent.append(weights.multiply(x, spec.latent[0]))
        x = latent[0].outputs[spec.latent[0]]
    flat = x.flatten(0, 1)
    routed = Routed(flat.detach(), scores.detach().log_softmax(-1), shares.detach(), flat.new_ones(len(flat), 1))
    result, products = torch.zeros_like(flat), []
    for index, expert in enumerate(spec.experts):
        if len(tokens := routed.tokens_of(index)):
            widening, wide = weights.widen(flat[None, tokens], expert)
            narrowing = weights.multiply(wide, expert.down)
            result.index_add_(0, tokens, narrowing.outputs[expert.down][0] * shares[tokens, index, None])
            if x.requires_grad:
                products.append((index, widening, narrowing))
    result = result.view_as(x)
    if spec.latent:
        latent.append(weights.multiply(result, spec.latent[1]))
        result = latent[1].outputs[spec.latent[1]]
    return MoeResult(result, routed, tuple(products), tuple(latent))
