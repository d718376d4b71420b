"""A packed projection with two small plain matrices beside it, which the kernel after it multiplies itself.

The kernel before writes one more inlet for them. They then cost no launch, and a norm can still run in a tail.
"""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.gpu.fusion.input_transform import plain_inlet
from kodkod.kernels.gpu.fusion.operands import Inlet
from kodkod.kernels.gpu.linear import Feed, PackedProjection
from kodkod.kernels.ops.projection import Product
from kodkod.kernels.reference.linear import saturate


@dataclass(frozen=True)
class TappedFeed(Feed):
    """The last inlet has the plain inputs. As with the others, their products have to be divided by `divisor`."""

    weights: Tensor = field(kw_only=True)

    def values(self) -> tuple[Tensor, ...]:
        x = self.inlets[-1].out
        if self.divisor:
            (shares,) = self.divisor
            scale = shares.parts[:, : -(-shares.width // 128)].sum(1, keepdim=True).rsqrt()
            plain = saturate(F.linear(x.float(), self.weights.float()) * scale, x.dtype)
        else:
            plain = F.linear(x, self.weights)
        return *super().values(), *plain.chunk(2, dim=1)


@dataclass(frozen=True, eq=False)
class Tapped:
    packed: PackedProjection
    weights: Tensor  # contiguous float16 [outputs, in_features]: one plain matrix above the other

    def feed(self, rows: int) -> Feed:
        inlets = self.packed.feed(rows).inlets
        if inlets[-1].places or inlets[-1].scales:
            inlets += (plain_inlet(rows, self.weights.shape[1], self.weights.device),)
        return TappedFeed(self.packed, rows, inlets, weights=self.weights)

    def start(self, x: Tensor) -> Product:
        x = x.contiguous()
        feed = self.packed.start(x)
        assert isinstance(feed, Feed)
        return TappedFeed(self.packed, len(x), (*feed.inlets, Inlet(x, x.shape[1])), weights=self.weights)
