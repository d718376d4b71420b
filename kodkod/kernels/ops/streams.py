"""A residual of several streams, side by side in each row (hyper-connections, arXiv 2409.19606), as Qwen4 has them.

A *mixer* stands where other families have a norm. With n the streams, each under its own RMSNorm:

    input = sum over the streams of n * sigmoid(up(silu(down(n))))
    gains = 2 * sigmoid(inject(n))

The layer's result is then added to each stream, times that stream's gain. The model divides by the number of streams
in three places, all of which come to dividing n, so the norm's weight includes it.

Embeddings of n-grams give a key for each stream and one value. With k and q the normed key and stream:

    s = k . q / sqrt(hidden)
    v = value * sigmoid(sign(s) * sqrt(max(|s|, LEAST_SCORE)))
    stream += v + silu(causal convolution of rms_norm(v))
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm

LEAST_SCORE = 1e-6


@dataclass(frozen=True, eq=False)
class StreamMixer:
    streams: int
    down: Projection
    up: Projection
    inject: Tensor | None  # float32 [streams, streams * hidden]. The mixer before the head has none


@dataclass(frozen=True)
class MixedResidual(Residual):
    """The streams that a mixer has read."""

    gains: Tensor | None = None  # float32 [rows, streams]


@dataclass(frozen=True)
class Injected:
    """A layer's result on its way into the streams. Its values are float32, and as wide as all of them."""

    product: Product
    gains: Tensor

    @property
    def rows(self) -> int:
        return self.product.rows

    def values(self) -> tuple[Tensor, ...]:
        return ((self.gains[:, :, None] * self.product.values()[0][:, None]).flatten(1),)


@dataclass(frozen=True)
class NgramWeights:
    """Contiguous float32."""

    streams: int
    norms: Tensor  # [3, streams * hidden]: of the keys, the streams, and the convolution's inputs
    filters: Tensor  # [taps, streams * hidden]
    eps: float


MixStreams = Callable[[Tensor, Injected | None, RmsNorm, StreamMixer, Projection], tuple[MixedResidual, Product]]
"""Adds any result to the float32 streams. Returns the sum, and the projection of the next layer's input."""

AddNgrams = Callable[[Tensor, Product, NgramWeights, Tensor, Tensor], Tensor]
"""Takes the float32 streams [T, width], the product of keys and value, the weights, `inputs` and `taps`, and returns
the new streams. It writes the convolution's inputs to the first T rows of `inputs`, whose other rows are earlier
tokens'. `taps`, int64 [T, taps], has the row that each filter takes."""
