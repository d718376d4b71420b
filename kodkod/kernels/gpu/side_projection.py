"""A packed projection with two small plain matrices beside it, which the kernel after it multiplies itself.

The kernel before writes one more input buffer for them. They then cost no launch, and a norm can still be fused.
"""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.gpu.fusion.input_transform import plain_input_buffer
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.linear import PackedProjection, PendingProduct
from kodkod.kernels.ops.projection import Product
from kodkod.kernels.reference.linear import saturate
from kodkod.system.units import ceil_div


@dataclass(frozen=True)
class PendingSideProduct(PendingProduct):
    """A product whose last input buffer holds the plain inputs. Their products, too, are divided by `divisor`."""

    weights: Tensor = field(kw_only=True)

    def values(self) -> tuple[Tensor, ...]:
        x = self.input_buffers[-1].out
        if self.divisor:
            (squares,) = self.divisor
            scale = squares.parts[:, : ceil_div(squares.width, 128)].sum(1, keepdim=True).rsqrt()
            plain = saturate(F.linear(x.float(), self.weights.float()) * scale, x.dtype)
        else:
            plain = F.linear(x, self.weights)
        return *super().values(), *plain.chunk(2, dim=1)


@dataclass(frozen=True, eq=False)
class SideProjection:
    packed: PackedProjection
    weights: Tensor  # contiguous float16 [outputs, in_features]: one plain matrix above the other

    def pending(self, rows: int) -> PendingProduct:
        input_buffers = self.packed.pending(rows).input_buffers
        if input_buffers[-1].places or input_buffers[-1].scales:
            input_buffers += (plain_input_buffer(rows, self.weights.shape[1], self.weights.device),)
        return PendingSideProduct(self.packed, rows, input_buffers, weights=self.weights)

    def start(self, x: Tensor) -> Product:
        x = x.contiguous()
        pending = self.packed.start(x)
        assert isinstance(pending, PendingProduct)
        input_buffers = *pending.input_buffers, InputBuffer(x, x.shape[1])
        return PendingSideProduct(self.packed, len(x), input_buffers, weights=self.weights)
