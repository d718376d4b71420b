"""Gathers the Hessian of each of a block's matrices from the calibration text.

Each expert has its own. One with under four tokens for each input borrows others at a quarter's weight: all the layer's
for gate and up, and near misses for down.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from kodkod.models.specs import MatrixSpec, MlpSpec, MoeSpec
from kodkod.quantize.forward.block import PlainBlock, Stream
from kodkod.quantize.forward.experts import Routed
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights
from kodkod.quantize.hessian import ENOUGH_TOKENS, Moments, damped

_SUBSTITUTE = 0.25  # the weight of a substitute token, relative to one that chose the expert
_PIECE_TOKENS = 4096


def block_moments(block: PlainBlock, stream: Stream, *, advance: bool = False) -> Iterator[tuple[MatrixSpec, Moments]]:
    """Each matrix's moments. Routed experts come last, one at a time: 256 experts' Hessians would not fit at once."""
    parts: list[list[Tensor]] = []

    def products() -> Iterator[LinearActivations]:
        for trace in stream.traces(block, advance=advance):
            yield from trace.products
            if routed := trace.routed:
                parts.append([each.cpu() for each in (routed.inputs, routed.scores, routed.shares, routed.magnitude)])

    yield from gather_moments(products())
    if block.spec.mlp.experts:
        whole = Routed(*(torch.cat(each) for each in zip(*parts, strict=True)))
        parts.clear()
        yield from _Experts(block.weights, block.spec.mlp, whole).moments()


def gather_moments(products: Iterable[LinearActivations]) -> Iterator[tuple[MatrixSpec, Moments]]:
    """Each matrix's moments, from its recorded inputs. Matrices that share an input share their moments."""
    sums: dict[tuple[MatrixSpec, ...], Tensor] = {}
    tokens: Counter[tuple[MatrixSpec, ...]] = Counter()
    for product in products:
        x = (product.inputs / product.magnitude).flatten(0, 1)
        if (matrices := tuple(product.outputs)) not in sums:
            sums[matrices] = x.new_zeros(x.shape[1], x.shape[1])
        sums[matrices].addmm_(x.T, x)
        tokens[matrices] += len(x)
    for matrices in list(sums):
        hessian = damped(sums.pop(matrices).div_(tokens[matrices]), tokens[matrices], matrices[0].name)
        yield from ((matrix, Moments(hessian, hessian.diagonal())) for matrix in matrices)


class _Experts:
    """The routed experts' Hessians. Each comes from the tokens that chose the expert, weighted by its routing weight.

    Most experts of a large MoE get too few, and some get none, so substitutes make up the number. For gate and up
    they are all the layer's tokens. For down they are those that came nearest to choosing it, run through the expert.
    """

    def __init__(self, weights: PlainWeights, spec: MoeSpec, routed: Routed) -> None:
        self._weights, self._spec, self._routed = weights, spec, routed
        self._total, hidden = routed.inputs.shape
        self._usual_square = float(routed.shares.square().sum()) / (self._total * spec.active)  # of a routing weight
        pieces = (piece.to(weights.device) for piece in torch.split(routed.inputs, _PIECE_TOKENS))
        self._pooled = self._squares(pieces, hidden).div_(self._total)

    def moments(self) -> Iterator[tuple[MatrixSpec, Moments]]:
        for index, expert in enumerate(self._spec.experts):
            tokens = self._routed.tokens_of(index)
            # ExLlamaV2 permutes a layer's input once for all its gates and ups.
            entry = Moments(self._gate_up_hessian(index, expert, tokens), self._pooled.diagonal())
            yield from ((matrix, entry) for matrix in expert.entry)
            hessian = self._down_hessian(index, expert, tokens)
            yield expert.down, Moments(hessian, hessian.diagonal())

    def _gate_up_hessian(self, index: int, expert: MlpSpec, tokens: Tensor) -> Tensor:
        pieces = self._pieces(tokens, self._routed.shares[tokens, index])
        sums = self._squares((x * factors for x, factors in pieces), expert.up.in_features)
        missing = self._missing(expert.up, tokens)
        sums.add_(self._pooled, alpha=missing * _SUBSTITUTE * self._usual_square)
        return self._hessian(sums, len(tokens), missing, expert.entry[0])

    def _down_hessian(self, index: int, expert: MlpSpec, tokens: Tensor) -> Tensor:
        missing = self._missing(expert.down, tokens)
        scores = self._routed.scores[:, index].index_fill(0, tokens, -torch.inf)
        nearest = scores.argsort(descending=True, stable=True)[:missing]
        substitutes = torch.full((missing,), (_SUBSTITUTE * self._usual_square) ** 0.5)
        shares, used = torch.cat([self._routed.shares[tokens, index], substitutes]), torch.cat([tokens, nearest])
        pieces = self._pieces(used, shares / self._routed.magnitude[used, 0])
        wide = (self._weights.widen(x, expert)[1] * factors for x, factors in pieces)
        return self._hessian(self._squares(wide, expert.down.in_features), len(tokens), missing, expert.down)

    def _missing(self, matrix: MatrixSpec, tokens: Tensor) -> int:
        return max(min(ENOUGH_TOKENS * matrix.in_features, self._total) - len(tokens), 0)

    def _hessian(self, sums: Tensor, own: int, missing: int, matrix: MatrixSpec) -> Tensor:
        """The damped Hessian. Substitutes add to its shape but not to its size, which shows the expert's use."""
        size = max(own, 1) / (own + _SUBSTITUTE * missing) / self._total
        return damped(sums.mul_(size), own + missing, matrix.name)

    def _pieces(self, tokens: Tensor, factors: Tensor) -> Iterator[Sequence[Tensor]]:
        for piece, each in zip(torch.split(tokens, _PIECE_TOKENS), torch.split(factors, _PIECE_TOKENS), strict=True):
            yield self._routed.inputs[piece].to(self._weights.device), each[:, None].to(self._weights.device)

    def _squares(self, pieces: Iterable[Tensor], width: int) -> Tensor:
        sums = torch.zeros(width, width, device=self._weights.device)
        for x in pieces:
            sums.addmm_(x.T, x)
        return sums
